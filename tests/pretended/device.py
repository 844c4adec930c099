"""The pretended GPU's books: its memory, and the launches, host waits and bytes of whatever runs on it."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

GIB = 2**30
CONTEXT = GIB  # what CUDA and its libraries are taken to hold beside the tensors
SOURCE = Path(__file__).with_name("backend.cpp")


@dataclass(frozen=True)
class Gpu:
    """The kind of GPU to pretend."""

    memory_gb: float = 80
    capability: tuple[int, int] = (9, 0)


@dataclass
class Counts:
    """What one stretch of a run did on the device."""

    launches: Counter = field(default_factory=Counter)  # by kernel
    waits: Counter = field(default_factory=Counter)  # by the line at which the host waited for the device
    traffic: Counter = field(default_factory=Counter)  # bytes by kernel, outside matrix products and attention
    before: int = 0  # bytes in use at its start, with CONTEXT
    peak: int = 0  # and the most during it
    tokens: int = 0  # of a micro-batch

    def add(self, other):
        self.launches.update(other.launches)
        self.waits.update(other.waits)
        self.traffic.update(other.traffic)


def obstacle():
    """Why this machine cannot pretend a GPU, if it cannot."""
    if torch.version.cuda or torch.version.hip or sys.platform != "linux":
        return "the pretended GPU needs a CPU build of PyTorch on Linux"
    return None if shutil.which("g++") else "the pretended GPU needs g++"


def compiled_backend():
    """The path of backend.cpp's library. It is compiled once for each version of that file and of PyTorch."""
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = SOURCE.parent / "__pycache__" / f"backend-{version}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        root = Path(torch.__file__).parent
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
        subprocess.run(["g++", *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


class Device:
    """One pretended GPU. Making it changes PyTorch for as long as the process lives."""

    def __init__(self, gpu):
        self.total = int(gpu.memory_gb * GIB)
        self.backend = ctypes.CDLL(compiled_backend())
        self.backend.pretended_install()
        self._allocated = ctypes.c_int64.in_dll(self.backend, "pretended_allocated")
        self._peak = ctypes.c_int64.in_dll(self.backend, "pretended_peak")
        ctypes.c_int64.in_dll(self.backend, "pretended_capacity").value = self.total - CONTEXT
        self.sections = defaultdict(list)  # the counts of each time that a named stretch ran
        self.caches = set()  # the addresses of KV caches, of which a kernel touches only a few rows
        self.is_capturing = False
        self.warns_of_waits = False
        self._counts = Counts()
        self._earlier_peak = 0  # the backend's own starts anew for each stretch

    @property
    def allocated(self):
        """The bytes of all tensors."""
        return self._allocated.value

    @property
    def peak(self):
        """The most that `allocated` has ever been."""
        return max(self._earlier_peak, self._peak.value)

    @contextmanager
    def counting(self, name):
        """Count a block, and file it under `sections[name]`. The blocks around it count it too."""
        outer = self._counts
        outer_peak = self._peak.value
        self._earlier_peak = self.peak
        self._peak.value = self.allocated
        self._counts = counts = Counts(before=CONTEXT + self.allocated)
        try:
            yield counts
        finally:
            counts.peak = CONTEXT + self._peak.value
            self._peak.value = max(outer_peak, self._peak.value)
            self._counts = outer
            self.sections[name].append(counts)
            if not self.is_capturing:
                outer.add(counts)

    def launch(self, kernel, traffic=0):
        self._counts.launches[kernel] += 1
        if traffic:
            self._counts.traffic[kernel] += traffic

    def replay(self, counts):
        self._counts.add(counts)

    def wait(self, kind):
        """The host waits for the device. As with CUDA, that is an error while a graph is being captured."""
        frame = sys._getframe()
        while frame.f_back and any(part in frame.f_code.co_filename for part in ("/torch/", str(SOURCE.parent))):
            frame = frame.f_back
        place = f"{kind} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        if self.is_capturing:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {place}")
        if self.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        self._counts.waits[place] += 1
