"""Who runs where on this machine. `launch` decides it, and the parts below follow it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Seat:
    """The hardware of one role."""

    devices: tuple[str, ...] = ()  # entries for CUDA_VISIBLE_DEVICES; none on a CPU
    threads: int | None = None  # for each of its processes; None leaves it to PyTorch


@dataclass(frozen=True)
class Placement:
    generation: Literal["shared", "separate", "attached"] = "shared"
    trainer: Seat = Seat()
    servers: tuple[Seat, ...] = ()  # one for each server to start; a shared vLLM or SGLang sits with the trainer
    urls: tuple[str, ...] = ()  # of the servers to attach to: `generator.urls`, or those that a Slurm job started
