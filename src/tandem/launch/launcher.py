"""Reads what the user's torchrun or `accelerate launch` asks for."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError
from tandem.launch import layouts, preflight
from tandem.system.network import LOOPBACK, is_loopback_address

OWNER = "TANDEM_LAUNCHED_PID"  # a rank's children inherit the launcher's variables, and are not ranks
# The number of ranks on this machine, as torchrun, DeepSpeed, Open MPI, MPICH and MVAPICH give it.
LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
ACCELERATE_DIMENSIONS = {
    "replicas": ["DP_REPLICATE"],
    "shard": ["DP_SHARD"],
    "tensor": ["TP"],
    "sequence": ["CP", "SP"],
}


@dataclass(frozen=True)
class Launcher:
    """This process's place among the ranks that torchrun, accelerate or srun started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    port: int

    @property
    def control_host(self) -> str:
        """The host on which rank 0 listens for the other ranks."""
        return LOOPBACK if self.local_size == self.size else self.host

    def inspect(self, marker: str | None) -> preflight.NodeReport:
        """Report on this rank's machine."""
        report = preflight.inspect_node(marker, gpus_wanted=0)
        report.settings["the number of processes that the launcher started"] = str(self.local_size)
        return report

    @classmethod
    def find(cls) -> Self | None:
        """Read the launcher's variables. Returns None unless it started this process as one of several ranks."""
        if "RANK" not in os.environ or world_size() <= 1:
            return None
        if os.environ.get(OWNER, str(os.getpid())) != str(os.getpid()):
            return None
        if not os.environ.get("MASTER_ADDR") or not os.environ.get("MASTER_PORT"):
            raise InputError("RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT. Set all four, or none.")
        rank = number_in("RANK")
        size = world_size()
        host = os.environ["MASTER_ADDR"]
        local_size = _local_size(size, host)
        local_rank = number_in("LOCAL_RANK", rank % local_size)
        if not (0 <= rank < size and 0 <= local_rank < local_size):
            raise InputError(
                f"RANK is {rank} of {size}, and LOCAL_RANK is {local_rank} of {local_size}. Count each from 0."
            )
        return cls(rank, size, local_rank, local_size, host, number_in("MASTER_PORT"))


def _local_size(size: int, host: str) -> int:
    for name in LOCAL_SIZES:
        if number_in(name) > 0:
            return number_in(name)
    if is_loopback_address(host):
        return size
    even = re.fullmatch(r"(\d+)(\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if even and number_in("SLURM_STEP_NUM_TASKS") == size:  # so srun started the ranks, and not their launcher
        return int(even[1])
    if "LOCAL_RANK" not in os.environ:
        return 1
    raise InputError(
        "LOCAL_RANK is set without LOCAL_WORLD_SIZE, so it is not known which GPUs the other ranks take. Set it to the "
        "number of ranks on each machine."
    )


def world_size() -> int:
    """The number of processes that the user's launcher started."""
    return number_in("WORLD_SIZE", 1)


def claim_rank() -> None:
    """Record in the environment that this process is the launcher's rank, and so that its children are not."""
    if Launcher.find():
        os.environ[OWNER] = str(os.getpid())


@contextmanager
def no_launcher() -> Iterator[None]:
    """Hide the launcher's variables within the block, so that this process can start ranks of its own."""
    before = os.environ.get(OWNER)
    os.environ[OWNER] = "none"
    try:
        yield
    finally:
        if before is None:
            del os.environ[OWNER]
        else:
            os.environ[OWNER] = before


def fit_to_launcher(config: Config) -> Config:
    """Return the config with the layout that the user's torchrun or `accelerate launch` asks for, if any."""
    if (launcher := Launcher.find()) is None:
        return config
    return fit_layout(config, launcher.size, launcher.local_size)


def fit_layout(config: Config, size: int, local_size: int) -> Config:
    """Return the config with a layout of `size` of the launcher's processes, of which each machine has `local_size`."""
    config = config.model_copy(deep=True)
    if _is_on("ACCELERATE_USE_MEGATRON_LM"):
        raise InputError("accelerate's Megatron-LM mode is not supported. Turn it off, and set trainer.parallel.")
    if _is_on("ACCELERATE_USE_PARALLELISM_CONFIG"):
        _take_dimensions(config)
    sharding, offload = _sharding()
    layout = config.trainer.parallel
    if layout.replicas == layout.shard == 1 and size % layout.processes == 0:
        data = size // layout.processes
        layout.shard = data if sharding else 1
        machines = size // local_size
        if "HYBRID" in sharding and data % machines == 0:
            layout.shard = data // machines
        layout.replicas = data // layout.shard
    if layout.processes != size:
        raise InputError(
            f"trainer.parallel: {layouts.describe(layout)} needs {layout.processes} processes, and the launcher "
            f"started {size}. {layouts.suggest(config, size)}"
        )
    if sharding and layout.shard == 1 < layout.replicas and "HYBRID" not in sharding:
        raise InputError(
            f"trainer.parallel.replicas: accelerate's config asks for {sharding}, and this layout would copy the whole "
            f"model to each replica. Set shard = {layout.replicas} in its place, or launch without that config."
        )
    config.trainer.cpu_offload |= offload and layout.shard > 1
    config.trainer.activation_checkpointing |= bool(sharding) and _is_on("FSDP_ACTIVATION_CHECKPOINTING")
    return config


def _take_dimensions(config: Config) -> None:
    layout = TrainerLayout()
    for name, theirs in ACCELERATE_DIMENSIONS.items():
        setattr(layout, name, max(1, *(number_in(f"PARALLELISM_CONFIG_{their}_SIZE", 1) for their in theirs)))
    if layout.processes > 1:
        if config.trainer.parallel not in (layout, TrainerLayout()):
            raise InputError(
                f"trainer.parallel: {layouts.describe(config.trainer.parallel)} contradicts accelerate's "
                f"parallelism_config, which has {layouts.describe(layout)}. Remove one of them."
            )
        config.trainer.parallel = layout


def _sharding() -> tuple[str, bool]:
    """Return the kind of sharding that accelerate's config names, if any, and whether it offloads to the CPU."""
    if _is_on("ACCELERATE_USE_FSDP"):
        named = {os.environ.get(f"FSDP_{key}", "").upper() for key in ("SHARDING_STRATEGY", "RESHARD_AFTER_FORWARD")}
        hybrid = named & {"4", "5", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"}
        kind = "" if named & {"3", "NO_SHARD"} else "FSDP HYBRID_SHARD" if hybrid else "FSDP"
        return kind, _is_on("FSDP_OFFLOAD_PARAMS")
    if _is_on("ACCELERATE_USE_DEEPSPEED"):
        file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        return zero_sharding({} if file.lower() == "none" else file)
    return "", False


def zero_sharding(config: dict[str, Any] | str | os.PathLike[str]) -> tuple[str, bool]:
    """Read a DeepSpeed config or its file: its ZeRO stage, as in "ZeRO-3" or "" for none, and whether it offloads.

    Under accelerate's DeepSpeed mode, accelerate's own settings fill in what it leaves out.
    """
    zero = read_json_settings("deepspeed", config).get("zero_optimization") or {}
    is_accelerates = _is_on("ACCELERATE_USE_DEEPSPEED")
    stage = str(zero.get("stage", "auto" if is_accelerates else 0))
    stage = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2") if stage == "auto" else stage
    targets = {
        (zero.get(f"offload_{part}") or {}).get("device")
        or os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE")
        for part in ("param", "optimizer")
    }
    return "" if stage == "0" else f"ZeRO-{stage}", bool(targets & {"cpu", "nvme"})


def read_json_settings(option: str, given: dict[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """Read the value of an option that is either a dict or the path of a JSON file."""
    try:
        return given if isinstance(given, dict) else dict(json.loads(Path(given).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{option}: cannot read {given}: {error}. Give a dict, or name a JSON file.") from None


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def number_in(name: str, default: int = 0) -> int:
    """Read a whole number from an environment variable."""
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise InputError(f"The environment variable {name} should be a number, not {os.environ[name]!r}.") from None
