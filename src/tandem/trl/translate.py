"""From a `GRPOConfig` to Tandem's own config, and from Tandem's messages back to TRL's names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from tandem.config.files import load_config
from tandem.config.schema import EVALUATED_SCHEDULES, Config, ScheduleName
from tandem.errors import InputError, TandemError, did_you_mean
from tandem.trl import advice, generation, services, sharding
from tandem.trl.batches import batching, total_updates, warmup_updates
from tandem.trl.options import Options
from tandem.trl.unmapped import refuse_unsupported

# Where each option goes. Its value goes as it is, unless `_converted` has another.
KEYS = {
    "output_dir": "run.dir",
    "seed": "run.seed",
    "max_steps": "run.updates",
    "shuffle_dataset": "data.shuffle",
    "max_prompt_length": "data.max_prompt_tokens",
    "chat_template_kwargs": "data.chat_template_args",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "min_p": "rollout.min_p",
    "repetition_penalty": "rollout.repetition_penalty",
    "max_tool_calling_iterations": "rollout.max_turns",
    "num_iterations": "algorithm.iterations",
    "loss_type": "algorithm.loss",
    "beta": "algorithm.beta",
    "epsilon": "algorithm.epsilon",
    "epsilon_high": "algorithm.epsilon_high",
    "delta": "algorithm.delta",
    "importance_sampling_level": "algorithm.importance_sampling_level",
    "scale_rewards": "algorithm.scale_rewards",
    "mask_truncated_completions": "algorithm.mask_truncated_completions",
    "use_bias_correction_kl": "algorithm.use_bias_correction_kl",
    "sapo_temperature_pos": "algorithm.sapo_temperature_pos",
    "sapo_temperature_neg": "algorithm.sapo_temperature_neg",
    "sync_ref_model": "algorithm.sync_ref_model",
    "ref_model_mixup_alpha": "algorithm.ref_model_mixup_alpha",
    "ref_model_sync_steps": "algorithm.ref_model_sync_steps",
    "multi_objective_aggregation": "algorithm.multi_objective_aggregation",
    "vespo_k_pos": "algorithm.vespo_k_pos",
    "vespo_lambda_pos": "algorithm.vespo_lambda_pos",
    "vespo_k_neg": "algorithm.vespo_k_neg",
    "vespo_lambda_neg": "algorithm.vespo_lambda_neg",
    "entropy_coef": "algorithm.entropy_coef",
    "top_entropy_quantile": "algorithm.top_entropy_quantile",
    "off_policy_mask_threshold": "algorithm.off_policy_mask_threshold",
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "lr_scheduler_kwargs": "optimizer.schedule_args",
    "warmup_steps": "optimizer.warmup_steps",
    "adam_beta1": "optimizer.beta1",
    "adam_beta2": "optimizer.beta2",
    "adam_epsilon": "optimizer.eps",
    "weight_decay": "optimizer.weight_decay",
    "max_grad_norm": "optimizer.max_grad_norm",
    "activation_checkpointing": "trainer.activation_checkpointing",
    "num_generations_eval": "eval.samples",
}
ARGUMENTS = {
    "model": "model.name",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "peft_config": "lora.target_modules",
    "metric_for_best_model": "optimizer.schedule_metric",
}
MOST, MOST_SECONDS = 2**24, 86_400.0  # for what TRL does not limit
SCHEDULES = {name: name for name in get_args(ScheduleName)} | {"constant_with_warmup": "constant"}
STRATEGIES = ("no", "steps", "epoch")
NUMBERS = (
    "num_train_epochs",
    "warmup_steps",
    "warmup_ratio",
    "logging_steps",
    "eval_steps",
    "eval_delay",
    "save_steps",
)
LOADING_OPTIONS = ("revision", "dtype", "torch_dtype", "quantization_config")
HARMLESS_LOADING_OPTIONS = ("attn_implementation", "device_map", "low_cpu_mem_usage", "trust_remote_code", "use_cache")


def native_config(args: Options, model_name: str, rows: int = 0) -> Config:
    """Translate TRL's options into Tandem's config.

    `rows` is the size of the training data, on which the length of the run and its warm-up may depend.
    """
    refuse_unsupported(args)
    _check(args)
    values = {key: getattr(args, option) for option, key in KEYS.items()} | _converted(args, rows)
    values |= generation.settings(args) | services.settings(args, rows) | sharding.settings(args)
    with in_trl_terms():
        return load_config({"model": {"name": model_name}}, values)


def asks_for_bfloat16(args: Options) -> bool:
    """Whether `bf16` or the options for loading the model name bfloat16."""
    loading = args.model_init_kwargs or {}
    return bool(args.bf16) or str(loading.get("dtype", loading.get("torch_dtype"))).endswith("bfloat16")


@contextmanager
def in_trl_terms() -> Iterator[None]:
    """Rewrite the errors and warnings of the block, so that they name TRL's options and give advice for a script."""
    options = {key: option for option, key in (KEYS | ARGUMENTS).items()}
    make_record = logging.getLogRecordFactory()

    def make_rewritten_record(*parts: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*parts, **named)
        if str(record.name).startswith("tandem."):
            record.msg = advice.rewrite(record.getMessage(), options)
            record.args = None
        return record

    logging.setLogRecordFactory(make_rewritten_record)
    try:
        yield
    except TandemError as error:
        error.args = (advice.rewrite(str(error), options),)
        raise
    finally:
        logging.setLogRecordFactory(make_record)


def _converted(args: Options, rows: int) -> dict[str, Any]:
    batch = batching(args)
    updates = total_updates(args, rows)
    scalings: dict[str | bool, str] = {True: "group", False: "none"}
    recompute = (args.gradient_checkpointing, args.activation_checkpointing, True)
    return {
        "rollout.max_turns": MOST if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations + 1,
        "rollout.max_result_chars": MOST,
        "rollout.tool_timeout": MOST_SECONDS,
        "model.revision": (args.model_init_kwargs or {}).get("revision") or "main",
        "model.dtype": "auto" if args.bf16 is None or args.fp16 or asks_for_bfloat16(args) else "float32",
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
        "run.updates": updates,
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
    for name in NUMBERS:
        value = getattr(args, name)
        unset = value is None and name in ("warmup_ratio", "eval_steps")
        if not unset and not (isinstance(value, int | float) and value >= 0):
            raise InputError(f"{name}: should be a number, 0 or more, not {value!r}.")
    if type(args.max_steps) is not int:
        raise InputError(f"max_steps: should be a whole number, not {args.max_steps!r}.")
    if args.max_steps < 0 and not args.num_train_epochs:
        raise InputError("num_train_epochs: should be above 0, unless max_steps is set.")
    for kind in ("logging", "eval"):
        every = getattr(args, f"{kind}_steps")
        if getattr(args, f"{kind}_strategy") == "steps" and (not every or (every > 1 and every % 1)):
            raise InputError(f"{kind}_steps: should be a number of updates or a fraction of the run, not {every!r}.")
    _check_best(args)
    if not isinstance(args.model_init_kwargs or {}, dict):
        raise InputError(f"model_init_kwargs: should be a dict, not {args.model_init_kwargs!r}.")
    for name, value in (args.model_init_kwargs or {}).items():
        if value is not None and name not in (known := (*LOADING_OPTIONS, *HARMLESS_LOADING_OPTIONS)):
            hint = did_you_mean(name, known) or " Load the model yourself, and pass it as `model`."
            raise InputError(f"model_init_kwargs: {name!r} is not supported.{hint}")
