"""Which of Tandem's config keys each of TRL's options sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from tandem.config.schema import AlgorithmConfig
from tandem.errors import OutOfMemory, TandemError
from tandem.trl.options import Options

# An option's value goes to its key as it is, unless translate.py converts it.
KEYS = {
    **{
        option.name: f"algorithm.{option.name}"
        for option in fields(Options)
        if option.name in AlgorithmConfig.model_fields
    },
    **{name: f"rollout.{name}" for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "output_dir": "run.dir",
    "seed": "run.seed",
    "max_steps": "run.updates",
    "shuffle_dataset": "data.shuffle",
    "max_prompt_length": "data.max_prompt_tokens",
    "chat_template_kwargs": "data.chat_template_args",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "max_tool_calling_iterations": "rollout.max_turns",
    "num_iterations": "algorithm.iterations",
    "loss_type": "algorithm.loss",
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
# What a script sets in place of each key, or of a whole section.
SET_BY = {key: option for option, key in KEYS.items()} | {
    "algorithm.mismatch_cap": "vllm_importance_sampling_clip_max",
    "algorithm.mismatch_correction": "vllm_importance_sampling_mode",
    "data.eval": "eval_dataset",
    "data.train": "train_dataset",
    "generator.engine": "use_vllm",
    "generator.max_context_tokens": "vllm_max_model_length",
    "generator.memory_fraction": "vllm_gpu_memory_utilization",
    "generator.parallel.tensor": "vllm_tensor_parallel_size",
    "generator.urls": "vllm_server_base_url",
    "lora": "peft_config",
    "model.dtype": "bf16",
    "model.name": "model",
    "model.quantize": "quantization_config",
    "optimizer.schedule_metric": "metric_for_best_model",
    "rewards": "reward_funcs",
    "rollout.environment": "environment_factory",
    "rollout.prompts_per_step": "per_device_train_batch_size",
    "rollout.tools": "tools",
    "trainer.parallel": "fsdp",
    "trainer.parallel.shard": "fsdp",
}
LESS_MEMORY = (
    "With GRPOTrainer, lower max_completion_length, pass a peft_config, or use several processes and fsdp=True."
)


@contextmanager
def naming_options() -> Iterator[None]:
    """Add a last line to an error of the block, with TRL's name for each config key that it is about."""
    try:
        yield
    except TandemError as error:
        options = {key: SET_BY.get(key) or SET_BY.get(key.partition(".")[0]) for key in error.config_keys}
        names = ", and ".join(f"{key} is set by {option}" for key, option in options.items() if option)
        line = LESS_MEMORY if isinstance(error, OutOfMemory) else names and f"With GRPOTrainer, {names}."
        if not str(error).endswith(line):  # an inner block may have added it
            error.args = (f"{error}\n{line}",)
        raise
