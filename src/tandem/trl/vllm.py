"""TRL's options for vLLM."""

import math
from collections.abc import Iterator
from typing import Any

from tandem.errors import InputError
from tandem.monitor.trackers import is_installed
from tandem.trl.options import Options

NO_CAP = 1e30  # the most that `algorithm.mismatch_cap` takes


def notices(args: Options) -> Iterator[str]:
    """Yield a note if vLLM is asked for and will not be used."""
    if args.use_vllm and not settings(args):
        yield "use_vllm: vLLM is not installed, so samples come from the built-in generator."


def settings(args: Options) -> dict[str, Any]:
    """Translate the options into values by config key. There are none unless vLLM is installed or is a server."""
    if not args.use_vllm or not (args.vllm_mode == "server" or is_installed("vllm")):
        return {}
    corrects = args.vllm_importance_sampling_correction
    if corrects and args.vllm_importance_sampling_clip_min is not None:
        raise InputError("vllm_importance_sampling_clip_min: is not supported. Remove it.")
    cap = args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max
    values = {
        "generator.engine": "vllm",
        "algorithm.mismatch_correction": args.vllm_importance_sampling_mode if corrects else "none",
        "algorithm.mismatch_cap": NO_CAP if cap in (None, math.inf) else cap,
    }
    if args.vllm_mode == "server":
        host = "127.0.0.1" if args.vllm_server_host == "0.0.0.0" else args.vllm_server_host
        return values | {"generator.urls": [args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}"]}
    return values | {
        "generator.parallel.tensor": args.vllm_tensor_parallel_size,
        "generator.memory_fraction": args.vllm_gpu_memory_utilization,
        "generator.max_context_tokens": args.vllm_max_model_length,
    }
