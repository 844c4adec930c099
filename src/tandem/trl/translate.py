"""Translates a `GRPOConfig` into Tandem's own config."""

import math
from typing import Any, get_args

import torch

from tandem.config.files import load_config
from tandem.config.schema import EVALUATED_SCHEDULES, Config, ScheduleName
from tandem.errors import InputError, did_you_mean
from tandem.system.processor import has_bfloat16
from tandem.trl import generation, sharding, vllm
from tandem.trl.batches import batching, total_updates, warmup_updates
from tandem.trl.names import KEYS, naming_options
from tandem.trl.options import Options
from tandem.trl.unmapped import refuse_unsupported

MOST, MOST_SECONDS = 2**24, 86_400.0  # for what TRL does not limit
SCHEDULES = {name: name for name in get_args(ScheduleName)} | {"constant_with_warmup": "constant"}
STRATEGIES = ("no", "steps", "epoch")
NUMBERS = ("num_train_epochs", "warmup_steps", "logging_steps", "eval_delay", "save_steps")
OPTIONAL_NUMBERS = ("warmup_ratio", "eval_steps")
LOADING_OPTIONS = ("revision", "dtype", "torch_dtype", "quantization_config")
HARMLESS_LOADING_OPTIONS = (
    *("attn_implementation", "device_map", "low_cpu_mem_usage"),
    *("trust_remote_code", "use_cache", "use_kernels"),
)


def native_config(args: Options, model_name: str, rows: int = 0) -> Config:
    """Translate TRL's options into Tandem's config.

    `rows` is the size of the training data, on which the length of the run and its warm-up may depend.
    """
    refuse_unsupported(args)
    _check(args)
    values = {key: getattr(args, option) for option, key in KEYS.items()} | _converted(args, rows)
    values |= generation.settings(args) | vllm.settings(args) | sharding.settings(args)
    with naming_options():
        return load_config({"model": {"name": model_name}}, values)


def asks_for_bfloat16(args: Options) -> bool:
    """Whether `bf16` or the options for loading the model name bfloat16."""
    loading = generation.as_dict(args, "model_init_kwargs")
    return bool(args.bf16) or str(loading.get("dtype", loading.get("torch_dtype"))).endswith("bfloat16")


def _dtype(args: Options) -> str:
    if asks_for_bfloat16(args):
        return "auto" if torch.cuda.is_available() or not has_bfloat16() else "bfloat16"
    return "auto" if args.bf16 is None or args.fp16 else "float32"


def _converted(args: Options, rows: int) -> dict[str, Any]:
    batch = batching(args)
    updates = total_updates(args, rows)
    scalings: dict[str | bool, str] = {True: "group", False: "none"}
    recompute = (args.gradient_checkpointing, args.activation_checkpointing, True)
    between_saves = args.save_steps if args.save_steps >= 1 else args.save_steps * updates
    if args.save_strategy == "epoch":
        between_saves = batch.updates_per_epoch(rows)
    return {
        "rollout.max_turns": MOST if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations + 1,
        "rollout.max_result_chars": MOST,
        "rollout.tool_timeout": MOST_SECONDS,
        "model.revision": generation.as_dict(args, "model_init_kwargs").get("revision") or "main",
        "model.dtype": _dtype(args),
        "data.chat": False,
        "data.overlong": "truncate",
        "data.chat_template_args": args.chat_template_kwargs or {},
        "rollout.prompts_per_step": batch.prompts,
        "algorithm.updates_per_batch": batch.updates_per_pass,
        "algorithm.scale_rewards": scalings.get(args.scale_rewards, args.scale_rewards),
        **_schedule(args),
        "optimizer.warmup_steps": warmup_updates(args, updates),
        "optimizer.max_grad_norm": args.max_grad_norm or 0,
        "trainer.activation_checkpointing": next(choice for choice in recompute if choice is not None),
        "eval.samples": args.num_generations_eval or args.num_generations,
        "eval.keep_best": False,
        "run.updates": updates,
        "run.checkpoint_every": max(1, math.ceil(between_saves / batch.updates)),
        "run.keep_checkpoints": 0 if args.save_strategy == "no" else min(args.save_total_limit or 2, 2),
    }


def _schedule(args: Options) -> dict[str, Any]:
    name = SCHEDULES[args.lr_scheduler_type]
    given = {} if name == "constant" else generation.as_dict(args, "lr_scheduler_kwargs")  # transformers ignores them
    arguments = {key: value for key, value in given.items() if value is not None}
    if name not in EVALUATED_SCHEDULES:
        return {"optimizer.schedule": name, "optimizer.schedule_args": arguments}
    metric = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if args.eval_strategy == "no" or metric == "loss":
        raise InputError(
            f"lr_scheduler_type: {name} follows evaluations, which have no loss here. Set eval_strategy, "
            'metric_for_best_model="reward" and lr_scheduler_kwargs={"mode": "max"}.'
        )
    return {
        "optimizer.schedule": name,
        "optimizer.schedule_args": {"mode": "min"} | arguments,
        "optimizer.schedule_metric": f"eval/{metric}",
    }


def _check_best(args: Options) -> None:
    for name, asked in {
        "load_best_model_at_end": args.load_best_model_at_end,
        "save_strategy": args.save_strategy == "best",
    }.items():
        if asked and ("no" in (args.eval_strategy, args.save_strategy) or not args.metric_for_best_model):
            raise InputError(f"{name}: a best model needs eval_strategy, save_strategy and metric_for_best_model.")
    if args.metric_for_best_model in ("loss", "eval_loss") and args.eval_strategy != "no":
        raise InputError('metric_for_best_model: evaluations have no loss here. Use "reward".')


def _check(args: Options) -> None:
    """What the native schema does not see."""
    choices = {"lr_scheduler_type": tuple(SCHEDULES), "vllm_mode": ("colocate", "server")}
    choices |= {f"{kind}_strategy": STRATEGIES for kind in ("logging", "eval")}
    choices["save_strategy"] = (*STRATEGIES, "best")
    choices["hub_strategy"] = ("every_save", "end", "checkpoint", "all_checkpoints")
    for name, allowed in choices.items():
        if (value := getattr(args, name)) not in allowed:
            raise InputError(f"{name}: {value!r} is not supported. Choose one of {', '.join(allowed)}.")
    for name in (*NUMBERS, *OPTIONAL_NUMBERS):
        value = getattr(args, name)
        unset = value is None and name in OPTIONAL_NUMBERS
        if not unset and not (isinstance(value, int | float) and value >= 0):
            raise InputError(f"{name}: should be a number, 0 or more, not {value!r}.")
    if args.max_completion_length is None:
        raise InputError("max_completion_length: needs a number, such as 2048. Memory is planned for it.")
    if type(args.max_steps) is not int:
        raise InputError(f"max_steps: should be a whole number, not {args.max_steps!r}.")
    if args.max_steps < 0 and not args.num_train_epochs:
        raise InputError("num_train_epochs: should be above 0, unless max_steps is set.")
    for kind in ("logging", "eval"):
        every = getattr(args, f"{kind}_steps")
        if getattr(args, f"{kind}_strategy") == "steps" and (not every or (every > 1 and every % 1)):
            raise InputError(f"{kind}_steps: should be a number of updates or a fraction of the run, not {every!r}.")
    _check_best(args)
    for name, value in generation.as_dict(args, "model_init_kwargs").items():
        if value is not None and name not in (known := (*LOADING_OPTIONS, *HARMLESS_LOADING_OPTIONS)):
            hint = did_you_mean(name, known) or " Load the model yourself, and pass it as `model`."
            raise InputError(f"model_init_kwargs: {name!r} is not supported.{hint}")
