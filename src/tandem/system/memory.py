"""Measures how much of the host's memory this process can still take, and frees what it no longer uses."""

import ctypes
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
# The limit, the use, and the line of memory.stat with the part of that use which the kernel can give back.
CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's


def total_bytes() -> int:
    """The memory of this machine, or of the container or Slurm job that this process is in."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def spare_bytes() -> int:
    """The memory that would be left if this process grew again to the most that it has ever held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    regrowth = max(0, peak - psutil.Process().memory_info().rss)
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())]) - regrowth


def trim_heap() -> None:
    """Hand the holes in the allocator's heap back to the system, where the allocator can."""
    if _malloc_trim:
        _malloc_trim(0)


def _cgroups() -> list[tuple[int, int]]:
    """List each limit that a container or a Slurm job puts on this process, with how much of it is used."""
    found = []
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers not in ("", "memory"):
            continue
        limit, usage, cache = CGROUP_V1 if controllers else CGROUP_V2
        own = Path(path.lstrip("/"))
        for folder in (CGROUPS / controllers / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # it has no limit, or is not visible from here
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                found.append((int((folder / limit).read_text()), used))
    return found
