"""The `[cluster]` and `[slurm]` sections."""

import datetime
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from tandem.config.section import Gibibytes, Section, SmallCount, SmallCountOrZero


class ClusterConfig(Section):
    """The machines and their devices."""

    generator_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the GPUs that generates, rounded down but at least one. Without GPUs, the share of the cores."""
    generator_devices: Annotated[list[SmallCountOrZero], Field(min_length=1)] | None = None
    """The GPUs that generate, counted from 0 within `CUDA_VISIBLE_DEVICES`."""
    nodes: SmallCount | None = None
    """The machines that `tandem plan` plans for. Unset: those of `[slurm]`, or one."""
    gpus_per_node: Annotated[int, Field(ge=0, le=1024)] | None = None
    """The GPUs of each machine, for `tandem plan` and for a Slurm job to ask for. Unset: those that are found."""
    memory_gb: Gibibytes | None = None
    """For `tandem plan`, the GiB of each GPU, or of a machine without any. Unset: what is found."""


def minutes_of(limit: str) -> float:
    """A time limit in minutes. Slurm's formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", limit, re.ASCII)
    if not match:
        raise ValueError(f'{limit!r} is not a time limit. Write "90" for minutes, "4:00:00", or "2-00:00:00" with days')
    parts = [int(part) for part in match[2].split(":")]
    units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
    return int(match[1] or 0) * 24 * 60 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _time_limit(limit: str) -> str:
    minutes_of(limit)
    return limit


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} should be one line of text")
    return text


def _option(text: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", text):
        raise ValueError(f'{text!r} should be one long option of sbatch, such as "--qos=high"')
    return text


Line = Annotated[str, AfterValidator(_one_line)]
TimeLimit = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, datetime.time) else value),  # unquoted, in TOML
    AfterValidator(_time_limit),
]


class SlurmConfig(Section):
    """The job that runs on a Slurm cluster."""

    trainer_nodes: SmallCount = 1
    """Nodes that train."""
    generator_nodes: SmallCountOrZero = 0
    """Nodes that generate."""
    partition: Line | None = None
    """Unset: the cluster's default."""
    account: Line | None = None
    """Unset: your default."""
    time: TimeLimit | None = None
    """The time limit as text, such as `"4:00:00"`. Near it the job saves and requeues. Unset: the partition's."""
    setup: list[str] = []
    """Shell lines that run first, as they are written, such as `"module load cuda"`."""
    options: list[Annotated[Line, AfterValidator(_option)]] = []
    """More options for `sbatch`, such as `"--qos=high"`. Each takes the place of Tandem's own of that name."""
