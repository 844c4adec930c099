"""Rewrites the advice in Tandem's messages as what a TRL script can do."""

import re

_ANEW = "train() without resume_from_checkpoint"
_SHARD = "start several processes with torchrun or accelerate launch, and set fsdp=True"
_FLOAT32 = "set bf16=False"

# Applied in order, to the messages in Tandem's own terms.
REWRITES = {
    r"Pass --(accept-changes|restart)\b.*": "Remove resume_from_checkpoint to begin anew.",
    r"(,? or) pass --restart[^.]*": rf"\1 call {_ANEW}",
    r"and pass --accept-changes": "and go on with train(resume_from_checkpoint=True)",
    r"Turn it off, and set trainer\.parallel\.": "Turn it off, and set fsdp=True.",
    r"Set shard = \d+ in its place": "Set fsdp=True",
    r" --restart gives those": f" {_ANEW} gives those",
    r"The same command continues it": "train(resume_from_checkpoint=True) continues it",
    r"run the same command again": "go on with train(resume_from_checkpoint=True)",
    r"Run the same command again to resume": "Resume with train(resume_from_checkpoint=True)",
    r"the same command starts again": f"{_ANEW} starts again",
    r"Raise trainer\.parallel\.shard; `tandem plan` shows what fits": f"Pass a peft_config, or {_SHARD}",
    r"Use trainer\.parallel\.replicas, or .*? its weights": "Remove it, and each process has the whole model",
    r"Remove model\.quantize": "Load it without quantization",
    r"Lower trainer\.micro_batch_tokens, .*?shard\.": f"Lower max_completion_length, pass a peft_config, or {_SHARD}.",
    r"`tandem plan` suggests a layout that fits": "use more processes with fsdp=True, or a peft_config",
    r"Lower generator\.cache_gb or generator\.max_batch_size": "Lower max_completion_length or the batch size",
    r"Raise generator\.cache_gb to go faster": "Lower max_completion_length to go faster",
    r" or rollout\.resample_rounds": "",
    r"`tandem check` shows": "The files in rollouts/ show",
    r"with `tandem check`, and mend its `function` or `args` under \[\[rewards\]\]": "in rollouts/, and mend it",
    r"Compare the two with `tandem check`, and try .*?\"stock\"": "Try use_vllm=False",
    r"set model\.dtype = \"float32\", or use generator\.engine .*?\"exact\"": f"{_FLOAT32}, or set use_vllm=False",
    r"Try model\.kernels = \"stock\", and if that fails too, model\.dtype = \"float32\"": "Try bf16=False",
    r" model\.kernels = \"stock\" corrects for the gap\.": "",
    r"or choose another engine": "or set use_vllm=False",
    r"use the built-in engine": "set use_vllm=False",
    r"Set data\.prompt_column, or build the prompt with data\.prompt_template": "Make one with dataset.map",
    r"data\.prompt_column": "the column `prompt`",
    r", data\.system_prompt and": " and",
    r"Add \[\[rewards\]\] with function = \"rewards\.py:name\"": "Pass reward_funcs",
    r"data\.chat_template_args = \{ continue_final_message = true \}": (
        'chat_template_kwargs={"continue_final_message": True}'
    ),
    r"\brewards\.(\d+)\.weight": r"reward_weights[\1]",
    r"\brewards\.(\d+)(\.args)?": r"reward_funcs[\1]",
}
# The keys that no single option becomes.
NAMES = {
    "run.report_to": "report_to",
    "run.steps": "max_steps",
    "rollout.prompts_per_step": "per_device_train_batch_size",
    "rollout.tools": "tools",
    "rollout.environment": "environment_factory",
    "rollout.max_turns": "max_tool_calling_iterations",
    "algorithm.updates_per_batch": "steps_per_generation",
    "algorithm.mismatch_cap": "vllm_importance_sampling_clip_max",
    "algorithm.mismatch_correction": "vllm_importance_sampling_mode",
    "generator.engine": "use_vllm",
    "generator.urls": "vllm_server_base_url",
    "generator.memory_fraction": "vllm_gpu_memory_utilization",
    "generator.max_context_tokens": "vllm_max_model_length",
    "generator.parallel.tensor": "vllm_tensor_parallel_size",
    "trainer.parallel.shard": "fsdp",
    "lora.peft_config": "peft_config",
    "model.dtype": "bf16",
    "model.quantize": "quantization_config",
}


def rewrite(message: str, options: dict[str, str]) -> str:
    """Put a message into TRL's terms. `options` has the option for each config key."""
    for pattern, replacement in REWRITES.items():
        message = re.sub(pattern, replacement, message)
    names = NAMES | options
    return re.sub(r"(?<![\w./])\w+(\.\w+)+", lambda key: names.get(key[0], key[0]), message)
