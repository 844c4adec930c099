"""TRL's options for what works beside the trainer: vLLM, trackers and checkpoints."""

import math
from collections.abc import Iterator
from typing import Any

from transformers.integrations import get_available_reporting_integrations

from tandem.errors import InputError
from tandem.monitor.trackers import is_installed
from tandem.trl import generation
from tandem.trl.batches import batching, total_updates
from tandem.trl.options import Options

TRACKERS = ("tensorboard", "wandb")
NO_CAP = 1e30  # the most that `algorithm.mismatch_cap` takes


def settings(args: Options, rows: int) -> dict[str, Any]:
    """Translate the options for vLLM, trackers and checkpoints into values by config key."""
    native = [name for name in trackers(args) if name != "wandb"]  # that one is tracking.py's
    return {"run.report_to": native, **_checkpoints(args, rows), **(_vllm(args) if has_vllm(args) else {})}


def has_vllm(args: Options) -> bool:
    """Whether vLLM will generate: it is asked for, and is either installed or a server."""
    return args.use_vllm and (_wants_server(args) or is_installed("vllm"))


def notices(args: Options) -> Iterator[str]:
    """Yield a note for each service that is asked for and will not be used, or not as TRL uses it."""
    yield from generation.notices(args)
    if args.use_vllm and not has_vllm(args):
        yield "use_vllm: vLLM is not installed, so samples come from the built-in generator."
    served = (*trackers(args), *other_trackers(args), "all", "none")
    if missed := [name for name in asked_trackers(args) if name not in served]:
        yield f"report_to: nothing goes to {', '.join(missed)}. Check the name, and install its package."


def _wants_server(args: Options) -> bool:
    return args.vllm_mode == "server"


def _vllm(args: Options) -> dict[str, Any]:
    corrects = args.vllm_importance_sampling_correction
    if corrects and args.vllm_importance_sampling_clip_min is not None:
        raise InputError("vllm_importance_sampling_clip_min: is not supported. Remove it.")
    cap = args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max
    values = {
        "generator.engine": "vllm",
        "algorithm.mismatch_correction": args.vllm_importance_sampling_mode if corrects else "none",
        "algorithm.mismatch_cap": NO_CAP if cap in (None, math.inf) else cap,
    }
    if _wants_server(args):
        host = "127.0.0.1" if args.vllm_server_host == "0.0.0.0" else args.vllm_server_host
        return values | {"generator.urls": [args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}"]}
    return values | {
        "generator.parallel.tensor": args.vllm_tensor_parallel_size,
        "generator.memory_fraction": args.vllm_gpu_memory_utilization,
        "generator.max_context_tokens": args.vllm_max_model_length,
    }


def asked_trackers(args: Options) -> list[str]:
    """`report_to` as a list."""
    return [args.report_to] if isinstance(args.report_to, str) else list(args.report_to or ())


def trackers(args: Options) -> list[str]:
    """The services of `report_to` that will get the metrics."""
    asked = asked_trackers(args)
    return [name for name in TRACKERS if (name in asked or "all" in asked) and is_installed(name)]


def other_trackers(args: Options) -> list[str]:
    """The other installed services of `report_to`, which get the log through their callbacks in `transformers`."""
    asked = [name for name in asked_trackers(args) if name not in TRACKERS]
    installed = get_available_reporting_integrations() if asked else []
    return [name for name in asked if name in installed]


def _checkpoints(args: Options, rows: int) -> dict[str, Any]:
    batch = batching(args)
    every = args.save_steps if args.save_steps >= 1 else args.save_steps * total_updates(args, rows)
    updates = batch.updates_per_epoch(rows) if args.save_strategy == "epoch" else every
    return {
        "run.checkpoint_every": max(1, math.ceil(updates / batch.updates)),
        "run.keep_checkpoints": 0 if args.save_strategy == "no" else min(args.save_total_limit or 2, 2),
        "eval.keep_best": False,
    }
