"""Measures what this rank is doing, so that a rank that hangs can be told from those that wait for it."""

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
_last_line = 0


@dataclass(frozen=True)
class Progress:
    """One rank's state at one moment."""

    file_mib: int  # that it has read and written
    place: str | None = None  # its innermost line outside PyTorch; None on rank 0 between two commands
    is_stuck: bool = False  # it is in the same call, and at the same line, as when it was last measured
    in_collective: bool = False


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
    """Sample the stack of this rank's working thread. Any thread may call it."""
    global _last_line
    innermost = sys._current_frames().get(_working_thread or 0)
    if innermost is None:
        return Progress(_file_mib())
    # A flag that only debuggers read marks the call as seen. To keep the frame itself would keep its tensors alive.
    is_stuck = not innermost.f_trace_lines and innermost.f_lineno == _last_line
    innermost.f_trace_lines = False
    _last_line = innermost.f_lineno
    places = (
        f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_stack(innermost)
        if not Path(frame.f_code.co_filename).is_relative_to(torch.__path__[0])
    )
    in_collective = Path(innermost.f_code.co_filename).is_relative_to(dist.__path__[0])
    return Progress(_file_mib(), next(places, None), is_stuck, in_collective)


def _file_mib() -> int:
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # only Linux has these
        counters = psutil.Process().io_counters()
        return (counters.read_bytes + counters.read_chars + counters.write_chars) >> 20
    return 0
