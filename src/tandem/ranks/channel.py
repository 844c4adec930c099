"""JSON between all the ranks, over a process group that never times out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tandem.errors import InputError, TandemError

Failure = TypeVar("Failure", bound=BaseException)

PATIENCE = timedelta(days=365)  # rank 0 may be busy for hours; a rank that dies closes its sockets
FRAME = 2048  # bytes that always travel, with the size first, so that most messages take one round
SHARED_ERRORS = (InputError, TandemError, OSError)


@dataclass
class World:
    """What lasts as long as the default process group."""

    default_group: Any
    group: Any
    meshes: dict[tuple[int, ...], Any] = field(default_factory=dict)
    objects: set[int] = field(default_factory=set)  # the handles of those that the other ranks have now
    out_of_step: bool = False  # a command broke off on this rank, so the others cannot be reached


_world: World | None = None


def world() -> World:
    """The first call forms the group, so every rank must make it."""
    global _world
    if _world is None or _world.default_group is not dist.group.WORLD:
        _world = World(dist.group.WORLD, dist.new_group(backend="gloo", timeout=PATIENCE))
    return _world


def announce(value: Any = None) -> Any:
    """Rank 0's value, on every rank."""
    group, leads = world().group, dist.get_rank() == 0
    data = _encode(value)
    dist.broadcast(data[:FRAME], 0, group)
    if (size := _size(data)) > FRAME:
        data = _padded(data, size)
        dist.broadcast(data[FRAME:], 0, group)
    return value if leads else _decode(data)


def announce_tensor(tensor: Tensor) -> None:
    """Overwrite a contiguous tensor with rank 0's."""
    dist.broadcast(tensor, 0, world().group if tensor.is_cpu else None)


def exchange(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    data = _encode(value)
    parts = _collect(data[:FRAME])
    if (size := max(map(_size, parts))) > FRAME:
        parts = _collect(_padded(data, size))
    return list(map(_decode, parts))


def together(error: Failure) -> Failure:
    """Mark an error as one that every rank raises at the same point. The ranks stay in step after it."""
    vars(error)["on_every_rank"] = True
    return error


def is_shared(error: BaseException) -> bool:
    return vars(error).get("on_every_rank", False)


@contextmanager
def agreed() -> Iterator[None]:
    """If the block fails in a foreseen way on any rank, it fails on all. In it, no rank may wait for one that fails."""
    try:
        yield
    except SHARED_ERRORS as error:
        exchange([next(index for index, kind in enumerate(SHARED_ERRORS) if isinstance(error, kind)), str(error)])
        together(error)
        raise
    for rank, failure in enumerate(exchange(None)):
        if failure:
            raise together(SHARED_ERRORS[failure[0]](f"{failure[1]} (on rank {rank})"))


def _collect(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor, world().group)
    return parts


def _encode(value: Any) -> Tensor:
    text = json.dumps(value, separators=(",", ":")).encode()
    data = bytearray((8 + len(text)).to_bytes(8, "little") + text).ljust(FRAME)
    return torch.from_numpy(np.frombuffer(data, np.uint8))


def _size(data: Tensor) -> int:
    return int.from_bytes(data[:8].numpy().tobytes(), "little")


def _padded(data: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(data, (0, size - len(data)))


def _decode(data: Tensor) -> Any:
    return json.loads(data[8 : _size(data)].numpy().tobytes())
