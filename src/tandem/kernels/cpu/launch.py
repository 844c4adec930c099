"""Compiles kernels and runs them on PyTorch's own threads, so that two pools never compete for the cores."""

import ctypes
import functools
import hashlib
import inspect
import re
import struct
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import numba
import torch
from numba import types
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from tandem.kernels.cpu.simd import emit_load, floats, instruction
from tandem.system import status

# A kernel's parameters are annotated with these, `int` or `float`. Tensors arrive as pointers to their first element.
Floats = Annotated[Any, torch.float32]
Integers = Annotated[Any, torch.int64]
Weights = Annotated[Any, torch.float32, torch.bfloat16, torch.float16]  # another argument says which
# A kernel is compiled apart for True and for False, which arrives as None. Numba drops what `is None` rules out.
Switch = int | None

# A kernel's first parameter: the thread's number, how many there are, and their counts of the tasks taken.
Thread = tuple[int, int, Any]
COUNTER = 8  # integers from one count to the next, so that each has a cache line

_integers = types.CPointer(types.int64)
_NUMBA_TYPES = {Floats: floats, Weights: floats, Integers: _integers, int: types.int64, float: types.float64}
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # a kernel can neither raise nor allocate

compiled = register_jitable(**_OPTIONS)
inlined = register_jitable(forceinline=True, **_OPTIONS)

Launch = Callable[[], None]

# Is told of each launch, with its arguments. The launch can be repeated while their memory lasts.
listener: ContextVar[Callable[[Launch, tuple[Any, ...]], None] | None] = ContextVar("listener", default=None)


class _AnnouncedCompiler(Compiler):
    """Numba's compiler, which it uses only for what is not in its cache."""

    def compile_extra(self, func: Any) -> Any:
        with status.doing("compiling the CPU kernels for the first run"):
            return super().compile_extra(func)


class Kernel:
    """Runs `body(thread, *arguments)` once on each thread. The body takes its own part of the work."""

    def __init__(self, body: Callable[..., None], is_switched_on: bool = False) -> None:
        self.body = body
        self.is_switched_on = is_switched_on
        self.kinds = [parameter.annotation for parameter in inspect.signature(body).parameters.values()][1:]
        self.dtypes = [getattr(kind, "__metadata__", ()) for kind in self.kinds]
        self.layout = struct.Struct("qq" + "".join("d" if kind is float else "q" for kind in self.kinds))
        self.switched_on = Kernel(body, True) if Switch in self.kinds and not is_switched_on else None

    def __call__(self, *arguments: Any) -> None:
        if self.switched_on and arguments[self.kinds.index(Switch)]:
            self.switched_on(*arguments)
            return
        words = []
        for argument, dtypes in zip(arguments, self.dtypes, strict=True):
            if dtypes and (argument.dtype not in dtypes or not argument.is_cpu):
                raise TypeError(f"{self.body.__name__} needs {dtypes[0]} on the CPU, not {argument.type()}")
            words.append(argument.data_ptr() if dtypes else argument)
        threads = torch.get_num_threads()
        counts = (ctypes.c_int64 * ((threads + 1) * COUNTER))()
        launch = functools.partial(
            self._launch, threads, self.layout.pack(threads, ctypes.addressof(counts), *words), counts
        )
        launch()
        if listen := listener.get():
            listen(launch, arguments)

    def _launch(self, threads: int, block: bytes, _kept_alive: Any) -> None:
        if _parallel_for()(0, threads, 1, self.entry.address, block):
            raise RuntimeError(f"PyTorch could not run {self.body.__name__} on its threads")

    @functools.cached_property
    def entry(self) -> Any:
        """The compiled function that PyTorch's threads call. It is compiled, or read from the cache, on first use."""
        known = _NUMBA_TYPES | {Switch: types.int64 if self.is_switched_on else types.none}
        arguments = types.Tuple([types.int64, _integers, *(known[kind] for kind in self.kinds)])
        unpack = instruction(arguments(types.voidptr))(
            lambda builder, block: emit_load(builder, block, _llvm_type(arguments))
        )
        # Globals rather than a closure, because Numba cannot cache a closure over functions.
        names = {"__name__": __name__, "body": compiled(self.body), "unpack": unpack, "_finish": _finish}
        entry = FunctionType(_entry_template.__code__, names)
        # Numba's cache notices changes to this file only, so the name carries a digest of all that the body uses.
        file = Path(self.body.__code__.co_filename)
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_with_imports(file)))).hexdigest()
        entry.__qualname__ = f"{file.stem}{self.body.__name__}{'_on' * self.is_switched_on}_{digest[:10]}"
        signature = types.void(types.int64, types.int64, types.voidptr)
        try:
            return numba.cfunc(signature, cache=True, pipeline_class=_AnnouncedCompiler, **_OPTIONS)(entry)
        except (RuntimeError, OSError):  # there is nowhere to write the cache
            return numba.cfunc(signature, pipeline_class=_AnnouncedCompiler, **_OPTIONS)(entry)


@functools.cache
def _with_imports(file: Path) -> set[Path]:
    """Return a file of kernels, and the files of this folder that it imports, directly or not."""
    names = re.findall(rf"^from {__package__}\.(\w+) import", file.read_text(encoding="utf-8"), re.MULTILINE)
    return {file}.union(*(_with_imports(Path(__file__).with_name(f"{name}.py")) for name in names))


def _entry_template(first: int, stop: int, block: Any) -> None:
    words = unpack(block)  # type: ignore[name-defined]  # noqa: F821
    for index in range(first, stop):
        body((index, words[0], words[1]), *words[2:])  # type: ignore[name-defined]  # noqa: F821
        _finish(words[0], words[1])


@instruction(types.int64(_integers, types.int64))
def _increment(builder: Any, counts: Any, index: Any) -> Any:
    """Atomically. Returns the count before."""
    return builder.atomic_rmw("add", builder.gep(counts, [index]), index.type(1), "acq_rel")


@compiled
def _finish(threads: int, counts: Any) -> None:
    """The last thread to finish clears the counts, so that the launch can be repeated."""
    if _increment(counts, threads * COUNTER) == threads - 1:
        for index in range(threads + 1):
            counts[index * COUNTER] = 0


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


@inlined
def ceil_div(count: int, size: int) -> int:
    """Divide, and round up."""
    return (count + size - 1) // size


@inlined
def split_range(count: int, unit: int, index: int, parts: int) -> tuple[int, int]:
    """Return the bounds of one of `parts` ranges of `count` items, cut at multiples of `unit`."""
    units = ceil_div(count, unit)
    return min(count, units * index // parts * unit), min(count, units * (index + 1) // parts * unit)


@inlined
def share(count: int, unit: int, thread: Thread) -> tuple[int, int]:
    """Return the bounds of this thread's part of `count` items, for work so short that no thread falls far behind."""
    return split_range(count, unit, thread[0], thread[1])


@compiled
def next_task(tasks: int, thread: Thread) -> int:
    """Take a task that nobody has taken, or return -1: those of the thread's own part in order, then the others'.

    One core is often slower than another, and which thread does a task never changes its result.
    """
    index, threads, counts = thread
    for distance in range(threads):
        owner = (index + distance) % threads
        start, stop = split_range(tasks, 1, owner, threads)
        task = start + _increment(counts, owner * COUNTER)
        if task < stop:
            return task
    return -1
