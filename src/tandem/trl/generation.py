"""Translates TRL's options for sampling. As in TRL, `generation_kwargs` override the others."""

from collections.abc import Iterator, Mapping
from typing import Any

from tandem.errors import InputError, did_you_mean
from tandem.trl.options import Options

# Under the names of both `transformers` and vLLM.
KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "stop_strings": "stop",
    "stop": "stop",
}
# What turns each filter off. Both libraries also take None for that, and vLLM a top-k of -1.
UNFILTERED = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
HARMLESS = ("use_cache", "cache_implementation", "disable_compile", "pad_token_id", "bos_token_id", "seed")
# Accepted with the value that says what Tandem does anyway.
NEUTRAL = {
    **dict.fromkeys(["do_sample", "include_stop_str_in_output"], True),
    **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p"], 1),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["min_new_tokens", "min_tokens", "min_length", "no_repeat_ngram_size"], 0),
    "ignore_eos": False,
}


def settings(args: Options) -> dict[str, Any]:
    """Translate the options for sampling, with `generation_kwargs` over them, into values by config key."""
    values = {name: getattr(args, name) for name in ("temperature", *UNFILTERED)} | _overrides(args)
    values |= {name: off for name, off in UNFILTERED.items() if values[name] is None}
    if values["top_k"] == -1:
        values["top_k"] = 0
    if isinstance(values.get("stop"), str | tuple):
        values["stop"] = [values["stop"]] if isinstance(values["stop"], str) else list(values["stop"])
    return {f"rollout.{name}": value for name, value in values.items()} | {"eval.temperature": values["temperature"]}


def notices(args: Options) -> Iterator[str]:
    """Yield a note for each key that changes only the sampling in TRL, and here the loss as well."""
    overrides = _overrides(args)
    if overrides.get("temperature", args.temperature) != args.temperature:
        yield f"generation_kwargs: its temperature applies to the loss too, where TRL would use {args.temperature}."
    length = args.max_completion_length
    if args.loss_type == "dr_grpo" and overrides.get("max_new_tokens", length) != length:
        yield f"generation_kwargs: dr_grpo divides by its limit on new tokens, where TRL would divide by {length}."


def as_dict(args: Options, option: str) -> dict[str, Any]:
    """Read an option that holds keywords."""
    given = getattr(args, option) or {}
    if not isinstance(given, Mapping):
        raise InputError(f"{option}: should be a dict, not a {type(given).__name__}.")
    return dict(given)


def _overrides(args: Options) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in as_dict(args, "generation_kwargs").items():
        if name in KEYS:
            found |= {KEYS[name]: value} if value is not None or name in UNFILTERED else {}
        elif value is None or name in HARMLESS or value == NEUTRAL.get(name):
            continue
        elif name in ("eos_token_id", "stop_token_ids"):
            raise InputError(f"generation_kwargs: {name!r} is not supported. Set model.generation_config.eos_token_id.")
        else:
            hint = did_you_mean(str(name), KEYS) or f" Remove it. The keys that take effect are {', '.join(KEYS)}."
            raise InputError(f"generation_kwargs: {name}={value!r:.80} is not supported.{hint}")
    return found
