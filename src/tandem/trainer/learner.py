"""The model that is being trained, as the rest of a run sees it: on rank 0, whatever the layout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from tandem.algorithm.updates import Update, affects_gradient, updates_of
from tandem.config.schema import Config
from tandem.engine.completion import Stops
from tandem.engine.driver import LocalGenerator
from tandem.engine.engine import engine_for
from tandem.engine.parallel import ParallelEngine
from tandem.errors import if_out_of_memory
from tandem.model import loading, lora
from tandem.model.build import portable
from tandem.model.gap import is_exact
from tandem.ranks.commands import Mirrored
from tandem.system import status
from tandem.trainer import export
from tandem.trainer.generation import SharedEngine
from tandem.trainer.worker import Worker
from tandem.types import Group, Metrics, Tokens, TrainRow, Tree, flatten, select, trees_of

# "trained": what the optimizer changes, by parameter name; with LoRA, the adapters.
# "merged": a plain model's weights, by the names in its saved checkpoint, with any adapters added in.
WeightKind = Literal["trained", "merged"]

LESS_MEMORY = "Lower trainer.micro_batch_tokens, or see trainer.activation_checkpointing and trainer.parallel.shard."


class Learner:
    """Trains the model on however many ranks there are. It lives on rank 0, and sends the others short commands."""

    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        model: Any = None,
        reference_model: Any = None,
        stop_ids: frozenset[int] = frozenset(),
        images: bool = False,
    ) -> None:
        """`model` and `reference_model` replace what the config names. Other ranks pass theirs to `follow`.

        `stop_ids` end a sample besides the model's own stop tokens. `images` says whether the run may have any.
        """
        self.tokenizer = tokenizer
        self.processes = config.trainer.parallel.processes
        supplied = {"model": model, "reference_model": reference_model}
        self.ranks = Mirrored(self.processes, Worker, portable(config), images, **supplied)
        obstacles = (model.obstacle_to_images for model in self.ranks.local.models.values())
        self.obstacle_to_images = next(filter(None, obstacles), None)
        self.policy = self.ranks.local.policy  # this rank's part
        self.backend = self.policy.backend
        self.config = config.with_model(  # with what `auto` came to on this machine
            kernels="exact" if self.backend.kernels.EXACT else "stock",
            dtype="bfloat16" if self.backend.dtype == torch.bfloat16 else "float32",
        )
        self.is_exact = is_exact(config, self.backend)  # the generator's log-probabilities have the trainer's bits
        self._skeleton = self.policy.sharded.skeleton
        self.stops = Stops(loading.stop_token_ids(self._skeleton, tokenizer) | stop_ids, tokenizer)
        self.adds_stop_tokens = loading.add_stop_tokens(self._skeleton, self.stops.token_ids)  # for what is saved
        loading.add_stop_tokens(self.policy.model, self.stops.token_ids)  # for a script that holds the model
        self.has_adapters = lora.has_adapters(self._skeleton)

    def set_micro_batch_tokens(self, tokens: int) -> None:
        """Tell every rank what `trainer.micro_batch_tokens` has come to."""
        self.config = self.config.with_micro_batch_tokens(tokens)
        self.ranks.call(Worker.set_micro_batch_tokens, tokens)

    def begin_training(self, total_updates: int) -> None:
        """Make the optimizer, and fix the KL reference at the present weights."""
        self.ranks.call(Worker.begin_training, total_updates)

    def updates(self, groups: Sequence[Group], version: int) -> list[Update]:
        """Divide a batch into its optimizer updates. `version` is that of the present weights."""
        algorithm = self.config.algorithm
        updates = updates_of(groups, algorithm, self.config.rollout.max_new_tokens, version)
        if len(updates) > 1 and not updates[0].lags and not self.is_exact:
            # The later updates compare with these weights, whose log-probabilities the generator only approximated.
            self.add_logprobs("policy", select(trees_of(groups), lambda row: affects_gradient(row, algorithm)))
        return updates

    @status.doing("updating")
    def backward(self, update: Update) -> Metrics:
        """Compute an update's gradient. Raises NotFinite if it cannot be used."""
        with if_out_of_memory("training", LESS_MEMORY):
            return self.ranks.call(Worker.backward, update)

    @status.doing("updating")
    def optimizer_step(self) -> Metrics:
        """Apply the gradient. Nothing else in training changes the weights."""
        with if_out_of_memory("training", LESS_MEMORY):
            return self.ranks.call(Worker.optimizer_step)

    def free_gradients(self) -> None:
        """Give up the gradients' memory after a step's updates, so that generation can have it."""
        self.ranks.call(Worker.free_gradients)

    def observe_evaluation(self, score: float) -> None:
        """Pass an evaluation's score to a learning-rate schedule that follows them."""
        self.ranks.call(Worker.observe_evaluation, score)

    def shared_generator(self) -> LocalGenerator:
        """The built-in engine on the trainer's own devices."""
        count = self.policy.mesh.ranks
        if count == 1:
            return LocalGenerator(engine_for(self.policy, self.stops, self.config.generator))
        return LocalGenerator(ParallelEngine(Mirrored(count, SharedEngine, self.ranks), self.stops))

    def logprobs(self, trees: Sequence[Tree], temperature: float, model: str = "policy") -> dict[TrainRow, list[float]]:
        """Compute the log-probabilities of each row's sampled tokens, under the "policy", "reference" or "teacher"."""
        found = self.ranks.call(Worker.logprobs, trees, temperature, model)
        return dict(zip(flatten(trees), found, strict=True))

    def transformers_logprobs(self, trees: Sequence[Tree], temperature: float) -> dict[TrainRow, list[float]]:
        """Compute the policy's with the model's own attention and operations, on each row alone."""
        found = self.ranks.call(Worker.transformers_logprobs, trees, temperature)
        return dict(zip(flatten(trees), found, strict=True))

    def add_logprobs(
        self, model: str, trees: Sequence[Tree], temperature: float | None = None, prompts: Sequence[Tokens] = ()
    ) -> None:
        """Store a model's log-probabilities in the rows. It reads `prompts`, if given, in place of the trees' own."""
        prompts = prompts or [tree[0].prompt for tree in trees]
        read = [
            [TrainRow(prompt, row.ids, row.sampled, images=row.images) for row in tree]
            for prompt, tree in zip(prompts, trees, strict=True)
        ]
        if not read:
            return
        with status.doing(f"running the {model} model"), if_out_of_memory("training", LESS_MEMORY):
            found = self.logprobs(read, temperature or self.config.rollout.temperature, model)
        for row, logprobs in zip(flatten(trees), found.values(), strict=True):
            row.logprobs[model] = logprobs

    @property
    def scores_during_updates(self) -> bool:
        """Whether another thread may call `add_logprobs` for a frozen model while this one is in `backward`."""
        return self.policy.mesh.ranks == 1

    def count_tokens_processed(self) -> int:
        """The tokens that have gone through the model on the trainer's ranks, in generation and in training."""
        return self.ranks.call(Worker.count_tokens_processed)

    def release_memory(self) -> None:
        """Hand back the memory that is kept for reuse, so that a server beside the trainer can have it."""
        self.ranks.call(Worker.release_memory)

    def weight_shapes(self, kind: WeightKind) -> dict[str, tuple[int, ...]]:
        """The names and shapes of what `weights` yields, in its order."""
        if kind == "merged":
            return {name: tuple(like.shape) for name, like in self._saved_shapes.items() if like.is_floating_point()}
        sharded = self.policy.sharded
        return {name: tuple(shape) for name, shape in sharded.shapes.items() if sharded.parameters[name].requires_grad}

    def weights(self, kind: WeightKind) -> Iterator[tuple[str, Tensor]]:
        """Whole float32 tensors, one at a time. A tied weight comes once."""
        if kind == "merged":
            tensors = export.checkpoint_tensors(self._skeleton, self._weight)
            return ((name, tensor) for name, tensor in tensors if tensor.is_floating_point())
        return ((name, self._weight(name)) for name in self.weight_shapes(kind))

    def largest_weight(self) -> float:
        """The largest magnitude among the trained weights. It is infinite if one is NaN."""
        return self.ranks.call(Worker.largest_weight)

    def weights_checksum(self) -> str:
        """Compute a checksum of the trained weights, which a step that is repeated must give again."""
        return self.ranks.call(Worker.weights_checksum)

    def save_state(self, folder: Path) -> None:
        """Write the trained weights and the optimizer. Raises OSError if they cannot be written."""
        self.ranks.call(Worker.save_state, folder.absolute())

    def snapshot_state(self, most_bytes: float) -> Callable[[Path], None] | None:
        """A `save_state` for the present state, which another thread may call during later updates.

        None if that would take more host memory than this, or if there are several ranks, which must write together.
        """
        return self.ranks.local.snapshot_state(most_bytes) if self.policy.mesh.ranks == 1 else None

    @status.doing("loading the checkpoint")
    def load_state(self, folder: Path, updates_done: int) -> None:
        """Read what `save_state` wrote. The optimizer must exist, so the KL reference has been fixed before."""
        self.ranks.call(Worker.load_state, folder.absolute(), updates_done)

    @status.doing("saving the model")
    def save_model(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a folder for `from_pretrained`, with the tokenizer, and with any adapters merged."""
        export.save_model(self._skeleton, self.tokenizer, folder, self._weight, dtype=dtype)

    def save_adapter(self, folder: Path, *, with_tokenizer: bool = True, portable: bool = False) -> None:
        """Write a folder for `peft.PeftModel.from_pretrained`. A base that exists nowhere goes into the run folder."""
        tokenizer = self.tokenizer if with_tokenizer else None
        bases = Path(self.config.run.dir) if self.config.run.dir else None
        export.save_adapter(self._skeleton, folder, self._weight, tokenizer, bases=bases, portable=portable)

    def save_settings(self, folder: Path) -> None:
        """Write the tokenizer and the configs of the model and its adapters, which a checkpoint lacks."""
        export.save_settings(self._skeleton, self.tokenizer, folder, self._weight)

    def _weight(self, name: str) -> Tensor:
        if self.policy.mesh.divides_weights:
            return self.ranks.call(Worker.weight, name)
        return self.ranks.local.weight(name)

    @functools.cached_property
    def _saved_shapes(self) -> dict[str, Tensor]:
        return export.checkpoint_shapes(self._skeleton)
