"""Rank 0's commands: "make this object" and "call this method of it", which every rank then carries out."""

import gc
import itertools
import logging
import pkgutil
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.errors import InputError, TandemError
from tandem.ranks import channel
from tandem.system import interrupts
from tandem.system.heavy_imports import heavy_imports

Local = TypeVar("Local")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_handles = itertools.count()
_forgotten: list[int] = []  # objects that rank 0 no longer has; the next command tells the others
_one_at_a_time = threading.Lock()


class Mirrored(Generic[Local]):
    """Rank 0's hold on an object of which each rank has its own. With one rank, calls go straight to the object."""

    def __init__(self, ranks: int, kind: type[Local], *arguments: Any, **supplied: Any) -> None:
        """`arguments` travel as JSON. `supplied` do not travel: the other ranks have passed their own to `follow`."""
        self._alone, self._handle = ranks == 1, next(_handles)
        present = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if not self._alone and present != ranks:
            raise TandemError(f"The layout takes {ranks} ranks, but the process group has {present}.")
        supplied = {name: value for name, value in supplied.items() if value is not None}
        with self._command({"make": f"{kind.__module__}:{kind.__qualname__}", "supplied": list(supplied)}, arguments):
            if not self._alone:
                channel.world().objects.add(self._handle)
                weakref.finalize(self, _forgotten.append, self._handle)
                _check_supplied(list(supplied), supplied)
            self.local = kind(*arguments, **supplied)

    def call(
        self,
        method: Callable[Concatenate[Local, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method on every rank, and return rank 0's result. Each argument is a tensor or fits in JSON."""
        if not self._alone and not (dist.is_initialized() and self._handle in channel.world().objects):
            raise TandemError("The other ranks have been dismissed.")
        with self._command({"call": method.__name__, "keywords": keywords}, arguments):
            return method(self.local, *arguments, **keywords)

    @contextmanager
    def _command(self, command: dict[str, Any], arguments: tuple[Any, ...]) -> Iterator[None]:
        with torch.inference_mode(False):  # gradients on, as on the other ranks, whatever the caller has set
            if self._alone:
                yield
                return
            tensors = {index: value for index, value in enumerate(arguments) if isinstance(value, Tensor)}
            with interrupts.deferred(), _in_step():
                command |= {
                    "handle": self._handle,
                    "arguments": [None if index in tensors else value for index, value in enumerate(arguments)],
                    "tensors": [[index, t.shape, str(t.dtype), t.device.type] for index, t in tensors.items()],
                    "forget": [_forgotten.pop() for _ in range(len(_forgotten))],
                }
                channel.announce(command)
                for tensor in tensors.values():
                    channel.announce_tensor(tensor.detach().contiguous())
                yield


def connect() -> None:
    """On every rank, once the default process group exists. Otherwise the first command does it."""
    channel.world()


def follow(model: Any = None, reference_model: Any = None) -> None:
    """On ranks above 0: carry out commands until dismissed. Raises any error that the other ranks do not share."""
    supplied, objects = {"model": model, "reference_model": reference_model}, dict[int, Any]()
    with _quietly(), torch.inference_mode(False):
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
        with interrupts.deferred(), suppress(TandemError, RuntimeError), _in_step():
            channel.world().objects.clear()
            channel.announce(None)
            dist.barrier(channel.world().group)


def _carry_out(command: dict[str, Any], objects: dict[int, Any], supplied: dict[str, Any]) -> None:
    if gone := objects.keys() & set(command["forget"]):
        for handle in gone:
            del objects[handle]
        gc.collect()  # a model holds cycles, and much memory
    arguments = command["arguments"]
    for index, shape, dtype, device in command["tensors"]:
        arguments[index] = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
        channel.announce_tensor(arguments[index])
    if "make" in command:
        _check_supplied(command["supplied"], supplied)
        own = {name: supplied[name] for name in command["supplied"]}
        with heavy_imports():
            kind = pkgutil.resolve_name(command["make"])
        objects[command["handle"]] = kind(*arguments, **own)
    else:
        getattr(objects[command["handle"]], command["call"])(*arguments, **command["keywords"])


def _check_supplied(names: list[str], supplied: dict[str, Any]) -> None:
    with channel.agreed():
        for name in names:
            if supplied[name] is None:
                raise InputError(f"{name}: only rank 0 was given this object. Pass it on every rank, or pass a name.")


@contextmanager
def _in_step() -> Iterator[None]:
    with _one_at_a_time:
        world = channel.world()
        if world.out_of_step:
            raise TandemError("The other ranks cannot be reached, because an earlier command broke off.")
        try:
            yield
        except BaseException as error:
            world.out_of_step = not channel.is_shared(error)
            raise


@contextmanager
def _quietly() -> Iterator[None]:
    """Rank 0 gives the same warnings."""
    logger = logging.getLogger("tandem")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
