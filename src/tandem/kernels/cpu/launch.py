"""Compiles kernels and runs them on PyTorch's own threads, so that two pools never compete for the cores."""

import ctypes
import functools
import hashlib
import inspect
import math
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import register_jitable

from tandem.kernels.cpu.simd import LANES, emit_load, floats, instruction

# A kernel's parameters are annotated with these, `int` or `float`. Tensors arrive as pointers to their first element.
Floats = Annotated[Any, torch.float32]
Integers = Annotated[Any, torch.int64]

_NUMBA_TYPES = {Floats: floats, Integers: types.CPointer(types.int64), int: types.int64, float: types.float64}
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # a kernel can neither raise nor allocate

# Numba's cache notices changes to a function's own file only, so the cached names carry a digest of all of them.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:10]

compiled = register_jitable(**_OPTIONS)
inlined = register_jitable(forceinline=True, **_OPTIONS)

_per_thread = threading.local()


class Kernel:
    """Runs `body(worker, workers, *arguments)` once on each thread. The body takes its own share of the work."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.kinds = [parameter.annotation for parameter in inspect.signature(body).parameters.values()][1:]
        self.dtypes = [getattr(kind, "__metadata__", [None])[0] for kind in self.kinds[1:]]
        self.layout = struct.Struct("".join("d" if kind is float else "q" for kind in self.kinds))

    def __call__(self, *arguments: Any) -> None:
        words = []
        for argument, dtype in zip(arguments, self.dtypes, strict=True):
            if dtype is not None and (argument.dtype is not dtype or not argument.is_cpu):
                raise TypeError(f"{self.body.__name__} needs {dtype} on the CPU, not {argument.type()}")
            words.append(argument if dtype is None else argument.data_ptr())
        workers = torch.get_num_threads()
        if _parallel_for()(0, workers, 1, self.entry.address, self.layout.pack(workers, *words)):
            raise RuntimeError(f"PyTorch could not run {self.body.__name__} on its threads")

    @functools.cached_property
    def entry(self) -> Any:
        arguments = types.Tuple([_NUMBA_TYPES[kind] for kind in self.kinds])
        unpack = instruction(arguments(types.voidptr))(
            lambda builder, block: emit_load(builder, block, _llvm_type(arguments))
        )
        # Globals rather than a closure, because Numba cannot cache a closure over functions.
        names = {"__name__": __name__, "body": compiled(self.body), "unpack": unpack}
        entry = FunctionType(_entry_template.__code__, names)
        entry.__qualname__ = f"{Path(self.body.__code__.co_filename).stem}{self.body.__name__}_{_DIGEST}"
        signature = types.void(types.int64, types.int64, types.voidptr)
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(entry)
        except (RuntimeError, OSError):  # there is nowhere to write the cache
            return numba.cfunc(signature, **_OPTIONS)(entry)


def _entry_template(first: int, stop: int, block: Any) -> None:
    for worker in range(first, stop):
        body(worker, *unpack(block))  # type: ignore[name-defined]  # noqa: F821


def _llvm_type(numba_type: Any) -> Any:
    return numba.core.datamodel.default_manager[numba_type].get_value_type()


@functools.cache
def _parallel_for() -> Any:
    """`torch_parallel_for`, from PyTorch's stable C interface."""
    folder = Path(torch.__file__).parent / "lib"
    library = next(path for path in folder.glob("*torch_cpu.*") if path.suffix in (".so", ".dylib", ".dll"))
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function


def workspace(floats_per_worker: int) -> torch.Tensor:
    """Scratch memory for one kernel call, reused by the next."""
    size = floats_per_worker * torch.get_num_threads()
    if getattr(_per_thread, "size", -1) < size:
        _per_thread.size, _per_thread.memory = size, torch.empty(size, dtype=torch.float32, device="cpu")
    return _per_thread.memory


def empty(*shape: int) -> torch.Tensor:
    """A float32 tensor for a kernel to fill.

    A large one comes from NumPy. PyTorch asks for aligned blocks, which glibc cannot place in a freed block of the same
    size, so its heap would fill with holes.
    """
    size = math.prod(shape)
    if size < 2**16:
        return torch.empty(shape, dtype=torch.float32)
    block = np.empty(size + LANES, np.float32)
    start = -block.ctypes.data // block.itemsize % LANES
    return torch.from_numpy(block[start : start + size].reshape(shape))


def differentiable(*tensors: torch.Tensor | None) -> bool:
    """Whether a gradient is wanted. If not, skipping `autograd.Function` saves much of a decode step's overhead."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


@inlined
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def share(count: int, unit: int, worker: int, workers: int) -> tuple[int, int]:
    """This worker's range of `count` items, cut at multiples of `unit`."""
    units = ceil_div(count, unit)
    return min(count, units * worker // workers * unit), min(count, units * (worker + 1) // workers * unit)
