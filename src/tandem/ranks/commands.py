"""Rank 0's commands: "make this object" and "call this method of it", which every rank then carries out."""

import gc
import itertools
import logging
import pkgutil
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.errors import InputError, TandemError
from tandem.ranks import channel, progress
from tandem.system import interrupts
from tandem.system.heavy_imports import heavy_imports

Local = TypeVar("Local")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_handles = itertools.count()
_forgotten: list[int] = []  # objects that rank 0 no longer has; the next command tells the others
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class _Handle:
    """Stands in a command for the object that each rank has behind a `Mirrored`."""

    number: int


@dataclass(frozen=True)
class _TensorToFollow:
    """Stands in a command for a tensor, which is broadcast after the command, from device to device."""

    shape: torch.Size
    dtype: torch.dtype
    device: str


@dataclass
class _Command:
    handle: int
    name: str  # of the method to call or, if there is a list of what is `supplied`, of the class to make
    arguments: list[Any]
    keywords: dict[str, Any] = field(default_factory=dict)
    supplied: list[str] | None = None
    forget: list[int] = field(default_factory=list)


class Mirrored(Generic[Local]):
    """Rank 0's handle on an object that each rank has a copy of. With one rank, calls go straight to the object."""

    def __init__(self, ranks: int, kind: type[Local], *arguments: Any, **supplied: Any) -> None:
        """Make the object on every rank. An argument that is itself `Mirrored` arrives as that rank's own object.

        `supplied` do not travel: the other ranks have passed their own to `follow`.
        """
        self._alone = ranks == 1
        self._handle = next(_handles)
        present = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if not self._alone and present != ranks:
            raise TandemError(f"The layout takes {ranks} ranks, but the process group has {present}.")
        supplied = {name: value for name, value in supplied.items() if value is not None}
        name = f"{kind.__module__}:{kind.__qualname__}"
        with self._announced(_Command(self._handle, name, list(arguments), supplied=list(supplied))):
            if not self._alone:
                channel.world().objects.add(self._handle)
                weakref.finalize(self, _forgotten.append, self._handle)
                _check_supplied(list(supplied), supplied)
            own = (value.local if isinstance(value, Mirrored) else value for value in arguments)
            self.local: Local = kind(*own, **supplied)

    def call(
        self,
        method: Callable[Concatenate[Local, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method on every rank, and return rank 0's result."""
        if not self._alone and not (dist.is_initialized() and self._handle in channel.world().objects):
            raise TandemError("The other ranks have been dismissed.")
        with self._announced(_Command(self._handle, method.__name__, list(arguments), keywords)):
            return getattr(self.local, method.__name__)(*arguments, **keywords)

    @contextmanager
    def _announced(self, command: _Command) -> Iterator[None]:
        with torch.inference_mode(False):  # gradients on, as on the other ranks, whatever the caller has set
            if self._alone:
                yield
                return
            tensors = [value for value in command.arguments if isinstance(value, Tensor)]
            command.arguments = list(map(_for_travel, command.arguments))
            with interrupts.deferred(), _in_sync():
                command.forget = [_forgotten.pop() for _ in range(len(_forgotten))]
                channel.announce(command)
                for tensor in tensors:
                    channel.announce_tensor(tensor.detach().contiguous())
                yield


def connect() -> None:
    """Form the group that commands travel in, on every rank. Otherwise the first command does it."""
    channel.world()


def follow(model: Any = None, reference_model: Any = None) -> None:
    """On ranks above 0: carry out commands until dismissed. Raises any error that the other ranks do not share."""
    supplied, objects = {"model": model, "reference_model": reference_model}, dict[int, Any]()
    with _quietly(), torch.inference_mode(False), progress.working():
        while command := channel.announce():
            try:
                _carry_out(command, objects, supplied)
            except Exception as error:
                if not channel.is_shared(error):
                    raise
        dist.barrier(channel.world().group)


def dismiss() -> None:
    """On rank 0: let `follow` return on the others. Does nothing once a command has broken off, or a rank is gone."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        with interrupts.deferred(), suppress(TandemError, RuntimeError), _in_sync():
            channel.world().objects.clear()
            channel.announce(None)
            dist.barrier(channel.world().group)


def _for_travel(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _TensorToFollow(value.shape, value.dtype, value.device.type)
    return _Handle(value._handle) if isinstance(value, Mirrored) else value


def _on_arrival(value: Any, objects: dict[int, Any]) -> Any:
    if isinstance(value, _TensorToFollow):
        tensor = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        channel.announce_tensor(tensor)
        return tensor
    return objects[value.number] if isinstance(value, _Handle) else value


def _carry_out(command: _Command, objects: dict[int, Any], supplied: dict[str, Any]) -> None:
    if gone := objects.keys() & set(command.forget):
        for handle in gone:
            del objects[handle]
        gc.collect()  # a model holds cycles, and much memory
    arguments = [_on_arrival(value, objects) for value in command.arguments]
    if command.supplied is None:
        getattr(objects[command.handle], command.name)(*arguments, **command.keywords)
        return
    _check_supplied(command.supplied, supplied)
    with heavy_imports():
        kind = pkgutil.resolve_name(command.name)
    objects[command.handle] = kind(*arguments, **{name: supplied[name] for name in command.supplied})


def _check_supplied(names: list[str], supplied: dict[str, Any]) -> None:
    with channel.agreed():
        for name in names:
            if supplied[name] is None:
                raise InputError(f"{name}: only rank 0 was given this object. Pass it on every rank, or pass a name.")


@contextmanager
def _in_sync() -> Iterator[None]:
    with _one_at_a_time, progress.working():
        world = channel.world()
        if world.out_of_sync:
            raise TandemError("The other ranks cannot be reached, because an earlier command broke off.")
        try:
            yield
        except BaseException as error:
            world.out_of_sync = not channel.is_shared(error)
            raise


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide Tandem's warnings on this rank, because rank 0 logs the same ones."""
    logger = logging.getLogger("tandem")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
