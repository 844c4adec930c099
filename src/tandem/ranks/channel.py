"""Sends Python objects between the ranks, over a process group that never times out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from tandem.errors import TandemError
from tandem.ranks.failures import pack_error, unpack_error

Error = TypeVar("Error", bound=BaseException)

PATIENCE = timedelta(days=365)  # for every collective; the watchdog ends a long wait, as it can name the cause


@dataclass
class World:
    """The state that belongs to one default process group, and is dropped with it."""

    default_group: Any
    group: Any
    meshes: dict[tuple[int, ...], Any] = field(default_factory=dict)
    objects: set[int] = field(default_factory=set)  # the handles of those that the other ranks have now
    out_of_sync: bool = False  # a command broke off on this rank, so the others cannot be reached


_world: World | None = None


def world() -> World:
    """Return the state of the present process group. The first call forms a group, so every rank must make it."""
    global _world
    if _world is None or _world.default_group is not dist.group.WORLD:
        _world = World(dist.group.WORLD, dist.new_group(backend="gloo", timeout=PATIENCE))
    return _world


def announce(value: Any = None) -> Any:
    """Broadcast rank 0's value, and return it on every rank."""
    box = [value]
    dist.broadcast_object_list(box, 0, world().group)
    return value if dist.get_rank() == 0 else box[0]


def announce_tensor(tensor: Tensor) -> None:
    """Overwrite a contiguous tensor with rank 0's."""
    dist.broadcast(tensor, 0, world().group if tensor.is_cpu else None)


def exchange(value: Any) -> list[Any]:
    """Gather every rank's value, and return the list on every rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, world().group)
    return values


def together(error: Error) -> Error:
    """Mark an error as one that every rank raises at the same point. The ranks stay in sync after it."""
    vars(error)["on_every_rank"] = True
    return error


def is_shared(error: BaseException) -> bool:
    """Whether every rank has raised this error."""
    return vars(error).get("on_every_rank", False)


@contextmanager
def agreed() -> Iterator[None]:
    """Raise a TandemError or an OSError of the block on every rank, if any rank has one.

    The block must hold no collective that a failing rank would miss.
    """
    try:
        yield
    except (TandemError, OSError) as error:
        exchange(pack_error(error) if isinstance(error, TandemError) else error)
        together(error)
        raise
    for rank, failure in enumerate(exchange(None)):
        if isinstance(failure, OSError):
            raise together(failure)
        if failure:
            raise together(unpack_error(failure, after=f" (on rank {rank})"))
