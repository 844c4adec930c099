"""The model that is being trained, as the rest of a run sees it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from tandem.config.schema import Config
from tandem.generator.builtin import BuiltinGenerator
from tandem.generator.completion import Stops
from tandem.generator.interface import Generator
from tandem.model import loading, lora
from tandem.model.policy import Policy
from tandem.model.reference import Reference
from tandem.model.selfcheck import choose_mode
from tandem.rollout import Group, Metrics, Sample
from tandem.trainer import state
from tandem.trainer.update import Trainer

# "trained": what the optimizer changes, by parameter name; with LoRA, the adapters.
# "merged": a plain model's weights, by the names in its saved checkpoint, with any adapters added in.
WeightKind = Literal["trained", "merged"]


class Learner:
    def __init__(self, config: Config, tokenizer: Any, model: Any = None, reference_model: Any = None) -> None:
        """`model` and `reference_model` take the place of what the config names."""
        self.config, self.tokenizer, self._reference_model = config, tokenizer, reference_model
        model = loading.prepare(loading.load_model(config.model) if model is None else model)
        if config.lora:
            model = lora.add_adapters(model, lora.peft_config(config.lora), config.run.seed)
        self.mode = choose_mode(model, config.model)
        self.policy = Policy(model, self.mode, activation_checkpointing=config.trainer.activation_checkpointing)
        self.stops = Stops(loading.stop_token_ids(model, tokenizer), tokenizer)
        self.has_adapters = lora.has_adapters(model)

    @property
    def tokens_processed(self) -> int:
        return self.policy.tokens_processed

    def shared_generator(self) -> Generator:
        """The built-in engine on the trainer's own devices."""
        return BuiltinGenerator(self.policy, self.stops, self.config.generator)

    def sample_logprobs(self, groups: Sequence[Group], temperature: float) -> dict[Sample, list[float]]:
        return self.policy.sample_logprobs(groups, temperature, self.config.trainer.micro_batch_tokens)

    def begin_training(self, total_updates: int) -> None:
        """Fix the reference at the present weights, and make the optimizer. It comes before `load_state`."""
        self._reference = Reference(self.policy, self._reference_model) if self.config.algorithm.beta else None
        self._trainer = Trainer(self.policy, self.config, total_updates)

    @property
    def annotates_during_updates(self) -> bool:
        """Whether another thread may call `annotate` while this one is in `train_on`."""
        return self._reference is None or not self._reference.is_base

    def annotate(self, groups: Sequence[Group]) -> None:
        """Give each sample its reference log-probabilities."""
        assert self._reference is not None
        self._reference.annotate(groups, self.config.rollout.temperature, self.config.trainer.micro_batch_tokens)

    def train_on(self, groups: Sequence[Group], version: int, before_change: Callable[[], None]) -> Iterator[Metrics]:
        """As `Trainer.train_on`. The caller may stop after any update."""
        return self._trainer.train_on(groups, version, before_change)

    def weight_shapes(self, kind: WeightKind) -> dict[str, tuple[int, ...]]:
        """In the order of `weights`."""
        return {name: tuple(weight.shape) for name, weight in self.weights(kind)}

    def weights(self, kind: WeightKind) -> Iterator[tuple[str, Tensor]]:
        """Whole float32 tensors, one at a time. A tied weight comes once."""
        model = lora.merged(self.policy.model) if kind == "merged" and self.has_adapters else self.policy.model
        for name, weight in model.named_parameters():
            if weight.requires_grad or kind == "merged":
                yield name, weight.detach()

    def save_state(self, folder: Path) -> None:
        """The trained weights and the optimizer. Raises OSError if they cannot be written."""
        state.save(self.policy.model, self._trainer.optimizer, folder)

    def load_state(self, folder: Path, updates_done: int) -> None:
        state.load(self.policy.model, self._trainer.optimizer, folder, updates_done)

    def save_model(self, folder: Path) -> None:
        """For `from_pretrained`, with the tokenizer, and with any adapters merged."""
        loading.save_model(self.policy.model, self.tokenizer, folder)

    def save_adapter(self, folder: Path) -> None:
        """For `peft.PeftModel.from_pretrained`."""
        self.policy.model.save_pretrained(str(folder))
