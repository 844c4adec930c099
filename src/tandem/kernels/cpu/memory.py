"""Memory for the kernels' results.

The system's allocator hands large blocks back when they are freed, and the next pass faults them in again, page by
page. A pool keeps them, in huge pages where the system has those.
"""

import bisect
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

FLOAT, LINE = 4, 64  # bytes; blocks start on a cache line
CHUNK = 1 << 30  # bytes asked of the system at once; they cost nothing until they are written
SMALLEST = 1 << 14  # floats; the system's allocator does well on less


class Chunk:
    """One large allocation from the system, with the list of its free ranges."""

    def __init__(self, size: int) -> None:
        memory = np.empty(size + LINE, np.uint8)  # NumPy asks for huge pages
        self.bytes = memory[-memory.ctypes.data % LINE :][:size]
        self.address = self.bytes.ctypes.data
        self.free = [(0, size)]
        self.touched = 0  # bytes from its start

    @property
    def unused(self) -> bool:
        """Whether all of it is free."""
        return self.free == [(0, len(self.bytes))]

    def take(self, size: int, touched_only: bool = False) -> int | None:
        """Take the first free range of so many bytes, and return its start. None if there is none."""
        for index, (start, stop) in enumerate(self.free):
            if start + size <= (min(stop, self.touched) if touched_only else stop):
                self.touched = max(self.touched, start + size)
                self.free[index : index + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        """Free a range, and join it with free neighbours."""
        first = last = bisect.bisect(self.free, (start, stop))
        if first and self.free[first - 1][1] == start:
            first, start = first - 1, self.free[first - 1][0]
        if last < len(self.free) and self.free[last][0] == stop:
            last, stop = last + 1, self.free[last][1]
        self.free[first:last] = [(start, stop)]


class MemoryPool:
    """A caching allocator of float32 tensors. A block is free again when the last tensor on it is gone."""

    def __init__(self, chunk: int = CHUNK) -> None:
        self.chunks: list[Chunk] = []
        self._chunk = chunk
        self._lock = threading.Lock()
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], Chunk, int, int]] = {}
        self._returned = deque[weakref.ref[np.ndarray]]()  # a tensor may die anywhere, even while the lock is held

    def take(self, shape: tuple[int, ...], otherwise: Callable[[], Tensor] | None = None) -> Tensor:
        """Lend a tensor. With an `otherwise`, the pool lends only memory that it has used before."""
        size = (math.prod(shape) * FLOAT // LINE + 1) * LINE
        with self._lock:
            self._collect()
            for chunk in self.chunks:
                if (start := chunk.take(size, touched_only=bool(otherwise))) is not None:
                    break
            else:
                if otherwise:
                    return otherwise()
                chunk = self._grow(size)
                start = 0
            block = np.ndarray(shape, np.float32, chunk.bytes, start)
            loan = weakref.ref(block, self._returned.append)
            self._lent[id(loan)] = loan, chunk, start, start + size
        return torch.from_numpy(block)

    def chunk_of(self, tensor: Tensor) -> Chunk | None:
        """Find the chunk that holds a tensor, if it is from this pool."""
        address = tensor.untyped_storage().data_ptr()
        return next((chunk for chunk in self.chunks if 0 <= address - chunk.address < len(chunk.bytes)), None)

    @property
    def blocks_in_use(self) -> int:
        """How many blocks are still lent."""
        return len(self._lent) - len(self._returned)

    def release(self) -> None:
        """Hand the unused chunks back to the system."""
        with self._lock:
            self._collect()
            self.chunks = [chunk for chunk in self.chunks if not chunk.unused]

    def _grow(self, size: int) -> Chunk:
        chunk = Chunk(max(size, self._chunk))
        chunk.take(size)
        self.chunks = [*(chunk for chunk in self.chunks if not chunk.unused), chunk]  # those were too small
        return chunk

    def _collect(self) -> None:
        while self._returned:
            _, chunk, start, stop = self._lent.pop(id(self._returned.popleft()))
            chunk.give_back(start, stop)


_shared = MemoryPool()
_private: ContextVar[MemoryPool | None] = ContextVar("pool", default=None)


def empty(*shape: int) -> Tensor:
    """Allocate a float32 tensor for a kernel to fill."""
    if pool := _private.get():
        return pool.take(shape)
    return _shared.take(shape) if math.prod(shape) >= SMALLEST else torch.empty(shape, dtype=torch.float32)


def workspace(floats_per_thread: int) -> Tensor:
    """Allocate scratch memory for one kernel call."""
    return empty(floats_per_thread * torch.get_num_threads())


def new_cache(like: Tensor, *shape: int) -> Tensor:
    """Allocate a KV cache, in the memory that the update has left if it fits.

    If not, a row costs nothing until it is used.
    """
    return _shared.take(shape, otherwise=lambda: like.new_empty(shape))


def new_gradient(weight: Tensor) -> Tensor:
    """Allocate a weight's gradient from the pool, so that the KV cache can have its memory between updates."""
    return empty(*weight.shape)


def release_memory() -> None:
    """Hand the shared pool's unused memory back to the system."""
    _shared.release()


@contextmanager
def taking_from(pool: MemoryPool) -> Iterator[None]:
    """Make `empty` take every tensor from this pool, within the block."""
    token = _private.set(pool)
    try:
        yield
    finally:
        _private.reset(token)
