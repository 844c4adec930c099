"""A model that only generates, and takes its weights from a trainer."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tandem.config.schema import Config
from tandem.engine.completion import Stops
from tandem.engine.engine import Steppable, engine_for
from tandem.engine.parallel import ParallelEngine, RankEngine
from tandem.errors import TandemError
from tandem.model import loading
from tandem.model.build import portable, start_policy, with_vision
from tandem.model.loaded import loaded
from tandem.ranks.commands import Mirrored


class ServedModel:
    """The model of `tandem serve` and its engine, on one rank or several. With `[lora]` it has unmerged adapters."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._ranks = Mirrored(config.generator.parallel.tensor, ServedEngine, portable(config))
        own = self._ranks.local.engine
        self.policy = own.policy  # this rank's part
        own.stops = Stops(loading.stop_token_ids(self.policy.model, tokenizer), tokenizer)
        self.engine: Steppable = own if self.policy.mesh.ranks == 1 else ParallelEngine(self._ranks, own.stops)
        weights = self.policy.sharded
        # What an update must hold: the same as `Learner.weight_shapes("trained")`.
        self.shapes = {
            name: tuple(weights.shapes[name]) for name, weight in weights.parameters.items() if weight.requires_grad
        }

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy whole tensors in, one at a time. An update may come in several calls, after the engine is cleared."""
        for name, weight in weights:
            if self.shapes.get(name) != weight.shape:
                raise TandemError(f"The model has no weight {name} of shape {tuple(weight.shape)}.")
            self._ranks.call(ServedEngine.assign, name, weight)


class ServedEngine(RankEngine):
    """One rank's part of the served model."""

    def __init__(self, config: Config) -> None:
        policy = start_policy(config, serving=True)
        with_vision(policy, not loaded(policy.model).processor.obstacle)
        super().__init__(engine_for(policy, Stops(frozenset(), None), config.generator), policy.mesh)

    def assign(self, name: str, whole: Tensor) -> None:
        """Overwrite this rank's rows of a weight."""
        policy = self.engine.policy
        policy.sharded.assign(name, whole)
        if policy.vision:
            policy.vision.tower.take_new_weights(name)
