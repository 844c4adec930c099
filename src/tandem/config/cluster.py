"""The `[cluster]` and `[slurm]` sections."""

import datetime
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from tandem.config.section import Gibibytes, Seconds, Section, SmallCount, SmallCountOrZero

HEAD_PORT = 29400
RANK_TIMEOUT = 1800.0


def split_address(address: str) -> tuple[str, int]:
    """Take `host:port` apart. An IPv6 address is in brackets, and the port may be left out."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", address, re.ASCII)
    if not match or not 0 < int(match[3] or HEAD_PORT) < 2**16 or (match[1] or match[2]) in ("0.0.0.0", "::"):
        raise ValueError(f'{address!r} should be where the other machines reach node 0, such as "node0:{HEAD_PORT}"')
    return match[1] or match[2], int(match[3] or HEAD_PORT)


def _address(address: str) -> str:
    split_address(address)
    return address


class ClusterConfig(Section):
    """The machines and their devices."""

    generator_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """This share of the GPUs generates, rounded down but at least one. Without GPUs, it is a share of the cores."""
    generator_devices: Annotated[list[SmallCountOrZero], Field(min_length=1)] | None = None
    """These GPUs generate. They are counted from 0 within `CUDA_VISIBLE_DEVICES`."""
    nodes: SmallCount | None = None
    """The run has this many machines. By default Slurm, torchrun, Kubeflow or SkyPilot says, or there is one."""
    generator_nodes: SmallCountOrZero = 0
    """This many of the machines generate instead of training. They are the last ones."""
    head: Annotated[str, AfterValidator(_address)] | None = None
    """The other machines reach node 0 at this `"host:port"`. The port defaults to 29400."""
    node_rank: SmallCountOrZero | None = None
    """This is the machine's own number, from 0. torchrun, Kubeflow and SkyPilot can set it for you."""
    join_timeout: Seconds = 300.0
    """Machines wait this many seconds for each other at the start, and for a lost generator node to return."""
    rank_timeout: Annotated[float, Field(ge=1, le=3e7)] = RANK_TIMEOUT
    """The run ends if a rank makes no progress for this many seconds."""
    gpus_per_node: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Each machine has this many GPUs, for `tandem plan`, Slurm and clusters. By default they are counted."""
    memory_gb: Gibibytes | None = None
    """`tandem plan` assumes this many GiB for each GPU, or for a machine without one. By default it looks."""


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
        raise ValueError("should be one line of text")
    return text


def _option(text: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", text):
        raise ValueError('should be one long option of sbatch, such as "--qos=high"')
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
    """This many nodes train."""
    generator_nodes: SmallCountOrZero = 0
    """This many more nodes generate."""
    partition: Line | None = None
    """The job runs in this partition. By default Slurm chooses."""
    account: Line | None = None
    """The job is charged to this account. By default Slurm chooses."""
    time: TimeLimit | None = None
    """The job has this time limit, such as `"4:00:00"`. Near the limit it saves and requeues itself."""
    setup: list[str] = []
    """These shell commands run before Tandem starts, such as `"module load cuda"`."""
    options: list[Annotated[Line, AfterValidator(_option)]] = []
    """These options go to `sbatch`, such as `"--qos=high"`. They replace Tandem's own of the same name."""
