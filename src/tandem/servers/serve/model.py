"""A model that only generates, and takes its weights from a trainer."""

import itertools
from collections.abc import Iterable, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from tandem.config.schema import Config
from tandem.errors import TandemError
from tandem.model.attention import KVCache
from tandem.model.build import portable, start_policy
from tandem.model.packing import Layout
from tandem.model.policy import Policy
from tandem.ranks.commands import Mirrored


class ServedModel:
    """With `[lora]` it has the same adapters as the trainer, unmerged. Under `tensor`, it is rank 0's to call."""

    def __init__(self, config: Config) -> None:
        self._ranks = Mirrored(config.generator.parallel.tensor, ServedPart, portable(config))
        own = self._ranks.local.policy
        self.policy = own if own.mesh.ranks == 1 else LeadingPolicy(self._ranks)
        trained = [name for name, weight in own.spread.parameters.items() if weight.requires_grad]
        self._shapes = {name: tuple(own.spread.shapes[name]) for name in trained}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What an update must hold: the same as `Learner.weight_shapes("trained")`."""
        return dict(self._shapes)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Whole tensors, copied in one at a time. An update may come in several calls."""
        for name, weight in weights:
            if self._shapes.get(name) != weight.shape:
                raise TandemError(f"The model has no weight {name} of shape {tuple(weight.shape)}.")
            self._ranks.call(ServedPart.assign, name, weight)


class OwnCache:
    """Holds the cache of a model that runs unpacked."""

    def __init__(self) -> None:
        self.contents: dict[str, Any] = {}


class ServedPart:
    """On each rank. It keeps a cache for each one that rank 0's caller still has."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.policy = start_policy(Config.model_validate(settings), serving=True)
        self.caches: MutableMapping[int, Any] = {} if self.policy.mesh.tensor.index else WeakValueDictionary()

    def assign(self, name: str, whole: Tensor) -> None:
        self.policy.spread.assign(name, whole)

    def decode(self, layout: dict[str, Any], rows: int, number: int, alive: list[int]) -> Tensor:
        return self.policy.decode(Layout(**layout), self._cache(number, alive, KVCache(rows)))

    def decode_unpacked(self, ids: list[list[int]], number: int, alive: list[int]) -> Tensor:
        return self.policy.decode_unpacked(torch.tensor(ids), self._cache(number, alive, OwnCache()).contents)

    def _cache(self, number: int, alive: list[int], new: Any) -> Any:
        for gone in set(self.caches) - set(alive):
            self.caches.pop(gone, None)
        return self.caches.setdefault(number, new)


class LeadingPolicy(Policy):
    """Decodes on every rank."""

    def __init__(self, ranks: Mirrored[ServedPart]) -> None:
        vars(self).update(vars(ranks.local.policy))
        self._ranks, self._next_number = ranks, itertools.count()
        self._numbers = WeakKeyDictionary[Any, int]()

    def decode(self, layout: Layout, cache: KVCache) -> Tensor:
        self.tokens_processed += len(layout)
        return self._ranks.call(ServedPart.decode, vars(layout), cache.rows, *self._identify(cache))

    def decode_unpacked(self, ids: Tensor, cache: dict[str, Any]) -> Tensor:
        self.tokens_processed += ids.numel()
        own = cache.setdefault("own", OwnCache())
        return self._ranks.call(ServedPart.decode_unpacked, ids.tolist(), *self._identify(own))

    def _identify(self, cache: KVCache | OwnCache) -> tuple[int, list[int]]:
        number = self._numbers.setdefault(cache, next(self._next_number))
        self._ranks.local.caches[number] = cache
        return number, list(self._numbers.values())
