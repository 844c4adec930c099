"""How far this rank has come, so that one that hangs can be told from those that wait for it."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

_working_thread: int | None = None


@dataclass(frozen=True)
class Progress:
    """One rank's state at one moment."""

    collectives: int  # that it has entered, in all its groups
    file_mib: int  # that it has read and written
    place: str | None  # the line of Python that it is at; None on rank 0 between two commands


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Mark the block as work that the ranks do together, in which each may have to wait for the others."""
    global _working_thread
    before = _working_thread
    _working_thread = threading.get_ident()
    try:
        yield
    finally:
        _working_thread = before


def measure() -> Progress:
    """Look at this rank, from any thread."""
    return Progress(_collectives(), _file_bytes() >> 20, _place())


def _collectives() -> int:
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(AttributeError, RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def _file_bytes() -> int:
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # only Linux has these
        counters = psutil.Process().io_counters()
        return counters.read_bytes + counters.read_chars + counters.write_chars
    return 0


def _place() -> str | None:
    """The innermost line outside PyTorch, whose own lines would not say which work this is."""
    innermost = sys._current_frames().get(_working_thread or 0)
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        if not Path(frame.f_code.co_filename).is_relative_to(torch.__path__[0]):
            return f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
    return None
