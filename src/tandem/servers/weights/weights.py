"""The trainer's weights in buckets, so that a second whole copy never exists."""

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from tandem.servers.clients.base import Shapes, Version
from tandem.servers.serve.messages import BUCKET_BYTES

if TYPE_CHECKING:
    from tandem.trainer.learner import Learner, WeightKind


class Transport(Protocol):
    def send(self, version: Version) -> None:
        """To every server that is up. One that fails is left down."""

    def close(self) -> None: ...


class Weights:
    def __init__(self, learner: "Learner", kind: "WeightKind", dtype: str) -> None:
        self.learner, self.kind, self.dtype = learner, kind, dtype
        self.layout: list[Shapes] = []
        room = 0
        for name, shape in learner.weight_shapes(kind).items():
            size = 4 * prod(shape)  # as the trainer holds it
            if size > room or not self.layout:
                self.layout.append({})
                room = BUCKET_BYTES
            self.layout[-1][name], room = shape, room - size

    def buckets(self, device: str) -> Iterator[dict[str, Tensor]]:
        """Each is emptied when the next is asked for."""
        weights, dtype = self.learner.weights(self.kind), getattr(torch, self.dtype)
        for shapes in self.layout:
            pairs = zip(shapes, weights, strict=False)
            bucket = {name: weight.to(device, dtype).contiguous() for _, (name, weight) in pairs}
            assert list(bucket) == list(shapes)
            yield bucket
            bucket.clear()
        assert next(weights, None) is None
