"""The trainer's weights in buckets, and the two ways to send them that need no process group."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from operator import methodcaller
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from tandem.errors import TandemError
from tandem.servers.clients.base import Shapes, Version
from tandem.servers.fleet import Fleet
from tandem.servers.serve.messages import BUCKET_BYTES
from tandem.system.storage import lacks_room
from tandem.trainer.learner import Learner, WeightKind
from tandem.trainer.shards import Shards


class Transport(Protocol):
    """A way to bring the trainer's weights to the servers."""

    def send(self, version: Version) -> None:
        """Send the weights to every server that is up. One that fails is left down."""

    def close(self) -> None:
        """Free what it holds."""


class WeightBuckets:
    """The weights that the servers get, divided into buckets of at most BUCKET_BYTES."""

    def __init__(self, learner: Learner, kind: WeightKind, dtype: str, without: tuple[str, ...] = ()) -> None:
        """`without` has the beginnings of the names that are not sent."""
        self.learner = learner
        self.kind = kind
        self.dtype = dtype
        self.without = without
        shapes = {name: shape for name, shape in learner.weight_shapes(kind).items() if not name.startswith(without)}
        self.all_shapes = shapes
        like = {name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for name, shape in shapes.items()}
        self._shards = Shards(like, BUCKET_BYTES)
        self.shapes: list[Shapes] = [{name: shapes[name] for name in names} for names in self._shards.names]

    def buckets(self, device: str) -> Iterator[dict[str, Tensor]]:
        """Yield the present weights, a bucket at a time. Each is emptied when the next is asked for."""
        return self._shards.fill(self._weights(), device)

    def save(self, folder: Path) -> None:
        """Write the present weights as safetensors files, one for each bucket."""
        self._shards.save(self._weights(), folder)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        return (entry for entry in self.learner.weights(self.kind) if not entry[0].startswith(self.without))


class Disk:
    """Sends weights through a folder that the servers can see too. They learn its name only once it is whole."""

    def __init__(self, fleet: Fleet, root: Path, write: Callable[[Path], None], is_adapter: bool = False) -> None:
        self.fleet = fleet
        self.root = root
        self.write = write
        self.is_adapter = is_adapter

    def send(self, version: Version) -> None:
        """Write a new folder in place of the last one, and have the servers read it."""
        # A name is never used twice, so that no network file system can answer from its cache.
        folder = self.root / f"version-{version.number:06d}-{secrets.token_hex(4)}"
        self.close()
        try:
            folder.mkdir(parents=True)
            self.write(folder)
        except (OSError, SafetensorError) as error:
            cause = f"the disk is full ({error})" if lacks_room(error) else error
            raise TandemError(
                f"The servers' weights cannot be written to {self.root}: {cause}. Make room, or set "
                'generator.weight_sync = "broadcast".'
            ) from None
        self.fleet.on_all(lambda client: client.load_adapter(folder) if self.is_adapter else client.load_folder(folder))

    def close(self) -> None:
        """Remove the weights from the disk."""
        for folder in self.root.glob("version-*"):
            shutil.rmtree(folder, ignore_errors=True)


class Upload:
    """Sends weights in the bodies of requests, which need no shared folder and no other port."""

    def __init__(self, fleet: Fleet, weights: WeightBuckets) -> None:
        self.fleet = fleet
        self.weights = weights

    def send(self, version: Version) -> None:
        """Upload each bucket in the safetensors format."""
        for bucket in self.weights.buckets("cpu"):
            self.fleet.on_all(methodcaller("upload", safetensors.torch.save(bucket)))

    def close(self) -> None:
        """Do nothing, as it holds nothing."""
