"""Turns `fsdp` and `deepspeed` into Tandem's own sharding over the launcher's processes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.launch.launcher import Launcher
from tandem.trl.options import Options


def settings(args: Options) -> dict[str, Any]:
    """Translate the options into values by config key. One process has nothing to shard."""
    if args.fsdp and args.deepspeed:
        raise InputError("fsdp, deepspeed: both shard the model. Remove one of them.")
    words = _fsdp(args) if args.fsdp else _deepspeed(args) if args.deepspeed else "no_shard"
    launcher = Launcher.find()
    if launcher is None or "no_shard" in words:
        return {}
    shard = launcher.local_size if "hybrid" in words else launcher.size
    return {
        "trainer.parallel.shard": shard,
        "trainer.parallel.replicas": launcher.size // shard,
        "trainer.cpu_offload": "offload" in words and shard > 1,
    }


def notices(args: Options) -> Iterator[str]:
    """Yield a note if DeepSpeed is asked for, since most of its config is not read."""
    if args.deepspeed:
        yield (
            "deepspeed: Tandem shards the model itself, and reads only the ZeRO stage and the offloading. "
            "The optimizer, the schedule and the batch sizes are those of GRPOConfig."
        )


def _fsdp(args: Options) -> str:
    """What is asked for, in the words of `fsdp`."""
    config = {key.removeprefix("fsdp_"): value for key, value in _read("fsdp_config", args.fsdp_config).items()}
    offload = "offload" if config.get("cpu_offload") or config.get("offload_params") else ""
    return f"{args.fsdp} {config.get('reshard_after_forward')} {offload}".lower()


def _deepspeed(args: Options) -> str:
    zero = _read("deepspeed", args.deepspeed).get("zero_optimization") or {}
    if str(zero.get("stage", 0)) == "0":
        return "no_shard"
    devices = {(zero.get(f"offload_{part}") or {}).get("device") for part in ("param", "optimizer")}
    return "full_shard offload" if devices & {"cpu", "nvme"} else "full_shard"


def _read(option: str, value: Any) -> dict[str, Any]:
    try:
        return dict(value or {}) if isinstance(value, dict | None) else dict(json.loads(Path(value).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{option}: cannot read {value!r:.80}: {error}. Pass a dict or a JSON file.") from None
