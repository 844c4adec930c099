"""The trainer's weights in buckets, so that a second whole copy never exists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tandem.servers.clients.base import Shapes, Version
from tandem.servers.serve.messages import BUCKET_BYTES
from tandem.trainer.learner import Learner, WeightKind
from tandem.trainer.shards import Shards


class Transport(Protocol):
    def send(self, version: Version) -> None:
        """To every server that is up. One that fails is left down."""

    def close(self) -> None: ...


class WeightBuckets:
    def __init__(self, learner: Learner, kind: WeightKind, dtype: str) -> None:
        self.learner = learner
        self.kind = kind
        self.dtype = dtype
        shapes = learner.weight_shapes(kind)
        like = {name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for name, shape in shapes.items()}
        self._shards = Shards(like, BUCKET_BYTES)
        self.shapes: list[Shapes] = [{name: shapes[name] for name in names} for names in self._shards.names]

    def buckets(self, device: str) -> Iterator[dict[str, Tensor]]:
        """Yield the present weights, a bucket at a time. Each is emptied when the next is asked for."""
        return self._shards.fill(self.learner.weights(self.kind), device)

    def save(self, folder: Path) -> None:
        """Write the present weights as safetensors files, one for each bucket."""
        self._shards.save(self.learner.weights(self.kind), folder)
