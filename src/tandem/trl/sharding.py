"""Turns `fsdp` and `deepspeed` into Tandem's own sharding over the launcher's processes."""

from collections.abc import Iterator
from typing import Any

from tandem.errors import InputError
from tandem.launch.launcher import Launcher, read_json_settings, zero_sharding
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
    """Join `fsdp` and `fsdp_config` into one text, in the words of `fsdp`, such as "hybrid_shard offload"."""
    given = read_json_settings("fsdp_config", args.fsdp_config or {})
    config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
    offload = "offload" if config.get("cpu_offload") or config.get("offload_params") else ""
    return f"{args.fsdp} {config.get('reshard_after_forward')} {offload}".lower()


def _deepspeed(args: Options) -> str:
    stage, offloads = zero_sharding(args.deepspeed)
    return "no_shard" if not stage else "offload" if offloads else "full_shard"
