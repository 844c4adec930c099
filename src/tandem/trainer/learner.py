"""The model that is being trained, as the rest of a run sees it: on rank 0, whatever the layout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from tandem.config.schema import Config
from tandem.engine.builtin import BuiltinGenerator
from tandem.engine.completion import Stops
from tandem.model import loading, lora
from tandem.model.build import portable
from tandem.ranks.commands import Mirrored
from tandem.trainer import export
from tandem.trainer.generation import check_fits, tokenizer_files
from tandem.trainer.worker import Plain, Worker
from tandem.types import Generator, Group, Metrics, Request, Sample, samples_of

# "trained": what the optimizer changes, by parameter name; with LoRA, the adapters.
# "merged": a plain model's weights, by the names in its saved checkpoint, with any adapters added in.
WeightKind = Literal["trained", "merged"]

TRAINED_FIELDS = ("ids", "logprobs", "finish_reason", "weight_version", "advantage", "loss_mask", "reference_logprobs")


class Learner:
    """Each command to the ranks is short, so between two of them rank 0 may take its time, or fail."""

    def __init__(self, config: Config, tokenizer: Any, model: Any = None, reference_model: Any = None) -> None:
        """`model` and `reference_model` replace what the config names. Other ranks pass theirs to `follow`."""
        self.config, self.tokenizer = config, tokenizer
        count = config.trainer.parallel.processes
        self.ranks = Mirrored(count, Worker, portable(config), model=model, reference_model=reference_model)
        self.policy = self.ranks.local.policy  # this rank's part
        self.mode, self._blueprint = self.policy.mode, self.policy.spread.blueprint
        self.stops = Stops(loading.stop_token_ids(self._blueprint, tokenizer), tokenizer)
        self.has_adapters = lora.has_adapters(self._blueprint)

    @property
    def tokens_processed(self) -> int:
        return self.ranks.call(Worker.tokens_processed)

    def shared_generator(self) -> Generator:
        """The built-in engine on the trainer's own devices."""
        if self.policy.mesh.ranks > 1:
            return SharedGenerator(self.ranks, self.stops)
        check_fits(self.config.generator.parallel.tensor, 1)
        return BuiltinGenerator(self.policy, self.stops, self.config.generator)

    def sample_logprobs(self, groups: Sequence[Group], temperature: float) -> dict[Sample, list[float]]:
        found = self.ranks.call(Worker.logprobs, _plain(groups), temperature)
        return dict(zip(samples_of(groups), found, strict=True))

    def transformers_logprobs(self, groups: Sequence[Group], temperature: float) -> dict[Sample, list[float]]:
        """From the model's own attention and operations, on each sample alone."""
        found = self.ranks.call(Worker.transformers_logprobs, _plain(groups), temperature)
        return dict(zip(samples_of(groups), found, strict=True))

    def begin_training(self, total_updates: int) -> None:
        """Fix the reference at the present weights, and make the optimizer. It comes before `load_state`."""
        self.ranks.call(Worker.begin_training, total_updates)

    @property
    def annotates_during_updates(self) -> bool:
        """Whether another thread may call `annotate` while this one is in `train_on`."""
        return self.policy.mesh.ranks == 1 or not self.config.algorithm.beta

    def annotate(self, groups: Sequence[Group]) -> None:
        """Give each sample its reference log-probabilities."""
        found = self.ranks.call(Worker.reference_logprobs, _plain(groups))
        for sample, logprobs in zip(samples_of(groups), found, strict=True):
            sample.reference_logprobs = logprobs

    def train_on(self, groups: Sequence[Group], version: int, before_change: Callable[[], None]) -> Iterator[Metrics]:
        """Run the step's updates one by one, and yield the metrics of each. The caller may stop after any.

        `version` is that of the present weights. `before_change` is called when an update's gradient is known to be
        finite, and neither the weights nor the optimizer have been touched.
        """
        self.ranks.call(Worker.begin_step, _plain(groups), version)
        while (metrics := self.ranks.call(Worker.next_gradient)) is not None:
            before_change()
            yield metrics | self.ranks.call(Worker.apply_gradient)

    def release_memory(self) -> None:
        """Hand back the memory that is kept for reuse, so that a server beside the trainer can have it."""
        self.ranks.call(Worker.release_memory)

    def weight_shapes(self, kind: WeightKind) -> dict[str, tuple[int, ...]]:
        """In the order of `weights`."""
        if kind == "merged":
            return {name: tuple(like.shape) for name, like in self._saved_shapes.items() if like.is_floating_point()}
        spread = self.policy.spread
        return {name: tuple(shape) for name, shape in spread.shapes.items() if spread.parameters[name].requires_grad}

    def weights(self, kind: WeightKind) -> Iterator[tuple[str, Tensor]]:
        """Whole float32 tensors, one at a time. A tied weight comes once."""
        if kind == "merged":
            tensors = export.checkpoint_tensors(self._blueprint, self._weight)
            return ((name, tensor) for name, tensor in tensors if tensor.is_floating_point())
        return ((name, self._weight(name)) for name in self.weight_shapes(kind))

    def save_state(self, folder: Path) -> None:
        """The trained weights and the optimizer. Raises OSError if they cannot be written."""
        self.ranks.call(Worker.save_state, str(folder.absolute()))

    def load_state(self, folder: Path, updates_done: int) -> None:
        self.ranks.call(Worker.load_state, str(folder.absolute()), updates_done)

    def save_model(self, folder: Path) -> None:
        """For `from_pretrained`, with the tokenizer, and with any adapters merged."""
        export.save_model(self._blueprint, self.tokenizer, folder, self._weight)

    def save_adapter(self, folder: Path) -> None:
        """For `peft.PeftModel.from_pretrained`."""
        export.save_adapter(self._blueprint, folder, self._weight)

    def _weight(self, name: str) -> Tensor:
        if self.policy.mesh.divides_weights:
            return self.ranks.call(Worker.weight, name)
        return self.ranks.local.weight(name)

    @functools.cached_property
    def _saved_shapes(self) -> dict[str, Tensor]:
        return export.checkpoint_shapes(self._blueprint)


class SharedGenerator:
    """Rank 0's hold on the `GeneratorPart` of each rank. As in one process, it samples from the present weights."""

    overlaps = False

    def __init__(self, ranks: Mirrored[Worker], stops: Stops) -> None:
        self._ranks, self._unsent_tokenizer, self.version = ranks, stops.tokenizer, 0
        ranks.call(Worker.open_generator, sorted(stops.token_ids))

    def publish(self, version: int) -> Metrics:
        self.version = version
        return {}

    def generate(self, requests: Sequence[Request]) -> list[list[Sample]]:
        if self._unsent_tokenizer is not None and any(request.sampling.stop for request in requests):
            self._ranks.call(Worker.take_tokenizer, tokenizer_files(self._unsent_tokenizer))
            self._unsent_tokenizer = None
        groups = self._ranks.call(Worker.generate, [asdict(request) for request in requests], self.version)
        return [[Sample(**fields) for fields in group] for group in groups]

    def sleep(self) -> None:
        self._ranks.call(Worker.free_generator)

    def close(self) -> None:
        """It starts nothing."""


def _plain(groups: Sequence[Group]) -> Plain:
    """For `from_plain`, without the texts and the user's objects."""
    return [
        {
            "prompt": {"ids": group.prompt.ids, "content": ""},
            "samples": [{name: getattr(sample, name) for name in TRAINED_FIELDS} for sample in group.samples],
        }
        for group in groups
    ]
