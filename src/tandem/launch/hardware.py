"""What a machine has, found without importing PyTorch."""

import csv
import functools
import os
import runpy
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from tandem.config.cluster import ClusterConfig
from tandem.errors import InputError
from tandem.system.memory import total_bytes

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """The GPUs, cores and memory of one machine."""

    gpus: tuple[str, ...]  # entries for CUDA_VISIBLE_DEVICES
    cores: int
    memory: float | None  # bytes of the smallest GPU, or of a machine without any


def this_machine() -> Hardware:
    """Find the hardware that this process may use."""
    installed = _installed_gpus()
    listed = listed_gpus()
    if not installed:
        return Hardware((), _cores(), total_bytes())
    found: dict[str, float | None] = {}
    for entry in [index for index, _, _ in installed] if listed is None else listed:
        sizes = [size for index, uuid, size in installed if entry == index or uuid.startswith(entry)]
        if not sizes and not entry.startswith("MIG-"):
            break  # as CUDA does
        found[entry] = sizes[0] if sizes else None
    memory = min(filter(None, found.values()), default=None) if found else total_bytes()
    return Hardware(tuple(found), _cores(), memory)


def described_node(cluster: ClusterConfig) -> Hardware:
    """Return the hardware that `[cluster]` describes. Its cores are not known, so this machine's are taken."""
    gpus = tuple(map(str, range(cluster.gpus_per_node or 0)))
    return Hardware(gpus, _cores(), cluster.memory_gb and cluster.memory_gb * GIB)


def listed_gpus() -> tuple[str, ...] | None:
    """Read the entries of CUDA_VISIBLE_DEVICES, whether or not there are such GPUs. None if it is not set."""
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries: list[str] = []
    for entry in map(str.strip, text.split(",")):
        if not entry.isdecimal() and not entry.startswith(("GPU-", "MIG-")):
            break
        if entry in entries:
            raise InputError(f"CUDA_VISIBLE_DEVICES names {entry} twice. Name each GPU once.")
        entries.append(entry)
    return tuple(entries)


@functools.cache
def torch_build() -> dict[str, Any]:
    """Read the values of `torch.version`."""
    spec = find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}


def _installed_gpus() -> list[tuple[str, str, float | None]]:
    """The index, UUID and bytes of each GPU that this build of PyTorch can use."""
    if listed_gpus() == () or not _torch_has_cuda():
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        rows = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        table = csv.reader(rows, skipinitialspace=True)
        return [(index, uuid, int(mib) * 2**20 if mib.isdecimal() else None) for index, uuid, mib in table]
    except (OSError, ValueError, subprocess.SubprocessError):
        return _gpus_from_torch() if any(Path(file).exists() for file in ("/dev/nvidiactl", "/dev/kfd")) else []


def _gpus_from_torch() -> list[tuple[str, str, float | None]]:
    """For a machine with a driver but no nvidia-smi."""
    import torch

    count = torch.cuda.device_count()
    return [(entry, entry, None) for entry in (listed_gpus() or [str(index) for index in range(count)])[:count]]


def _torch_has_cuda() -> bool:
    return bool(torch_build().get("cuda") or torch_build().get("hip"))


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
