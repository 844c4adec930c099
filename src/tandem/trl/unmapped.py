"""The options of TRL that have no counterpart in Tandem, with their defaults, and what becomes of each."""

from typing import Any

from tandem.errors import InputError

# They cannot change what is learnt.
HARMLESS: dict[str, Any] = {
    # speed and memory
    **dict.fromkeys(["activation_checkpointing_kwargs", "gradient_checkpointing_kwargs", "torch_empty_cache_steps"]),
    **dict.fromkeys(["torch_compile_backend", "torch_compile_mode", "liger_kernel_config", "tf32"]),
    **dict.fromkeys(["cache_implementation", "transformers_continuous_batching_config"]),
    **dict.fromkeys(["torch_compile", "use_liger_kernel", "use_liger_loss", "use_cache", "full_determinism"], False),
    **dict.fromkeys(["use_transformers_continuous_batching", "use_transformers_paged"], False),
    **dict.fromkeys(["unsloth_num_chunks", "unsloth_logit_chunk_multiplier", "unsloth_grpo_mini_batch"]),
    "pad_to_multiple_of": "auto",
    # loading data
    **dict.fromkeys(["dataloader_prefetch_factor", "dataloader_multiprocessing_context", "label_names", "data_seed"]),
    **dict.fromkeys(["dataloader_drop_last", "dataloader_persistent_workers", "remove_unused_columns"], False),
    **dict.fromkeys(["dataloader_pin_memory", "dataloader_in_order"], True),
    "dataloader_num_workers": 0,
    "length_column_name": "length",
    # several processes
    **dict.fromkeys(["ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"]),
    **dict.fromkeys(["ddp_static_graph", "ddp_backend"]),
    **dict.fromkeys(["average_tokens_across_devices", "ds3_gather_for_generation", "log_on_each_node"], True),
    "ddp_timeout": 1800,
    "local_rank": -1,
    # logs
    **dict.fromkeys(["logging_dir", "disable_tqdm", "num_completions_to_print"]),
    **dict.fromkeys(["logging_nan_inf_filter", "skip_memory_metrics", "log_multimodal"], True),
    "include_num_input_tokens_seen": "no",
    "debug": "",
    # evaluation
    **dict.fromkeys(["eval_accumulation_steps", "include_for_metrics"]),
    **dict.fromkeys(["prediction_loss_only", "eval_use_gather_object", "batch_eval_metrics"], False),
    **dict.fromkeys(["bf16_full_eval", "do_train", "do_eval", "do_predict"], False),
    "eval_do_concat_batches": True,
    "per_device_eval_batch_size": 8,
    # checkpoints and the hub
    **dict.fromkeys(["save_on_each_node", "hub_always_push", "overwrite_output_dir", "enable_jit_checkpoint"], False),
    "resume_from_checkpoint": None,
    "save_safetensors": True,
    # vLLM
    "vllm_device": None,
    "vllm_model_impl": "vllm",
    "vllm_enable_sleep_mode": False,
    "vllm_server_timeout": 240.0,
    "vllm_group_port": 51216,
    # read only together with something that is refused
    "entropy_coef_min": 0.0,
    "entropy_coef_max": 1.0,
    "entropy_coef_delta": 0.005,
    "entropy_target": 0.2,
}

_ADAMW = ("adamw_torch_fused", "adamw_torch")
_SMALL_ADAMW = (
    *("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "adamw_torch_4bit"),
    *("paged_adamw_8bit", "paged_adamw_32bit"),
)
_NO_FLOAT16 = "Tandem computes in bfloat16 on a GPU that has it, and otherwise in float32"

# Harmless too, but whoever sets one waits for something to happen: the quiet values, default first, and the notice.
NOTICED: dict[str, tuple[list[Any], str]] = {
    "log_completions": ([False], "completions are not printed; they go to rollouts/, and to wandb if it is in use"),
    "log_completions_hub_repo": ([None], "completions are not uploaded"),
    "fp16": ([False], _NO_FLOAT16),
    "fp16_full_eval": ([False], _NO_FLOAT16),
    "vllm_sampling_params": (
        [None],
        "it is not read; samples follow temperature, top_p, top_k and min_p of GRPOConfig",
    ),
    "trust_remote_code": ([False], "only the model code in transformers is run"),
}

# Any value but these would change the result. The default comes first.
REFUSED: dict[str, list[Any]] = {
    "optim": [*_ADAMW, *_SMALL_ADAMW],
    "optim_args": [None],
    "optim_target_modules": [None],
    "cast_lm_head_to_fp32": [False],
    "label_smoothing_factor": [0.0],
    "neftune_noise_alpha": [None],
    "router_aux_loss_coef": [None, 0.0],
    "auto_find_batch_size": [False],
    "train_sampling_strategy": ["random"],
    "vllm_structured_outputs_regex": [None],
    "use_adaptive_entropy": [False],
    "ignore_data_skip": [False],
    "accelerator_config": [None, {}, {"dispatch_batches": False}],
    "parallelism_config": [None],
}

DEFAULTS: dict[str, Any] = {
    **HARMLESS,
    **{name: quiet[0] for name, (quiet, _) in NOTICED.items()},
    **{name: accepted[0] for name, accepted in REFUSED.items()},
}
# For a command line's parser: the types of those that are None by default, and are not text.
TYPES: dict[str, Any] = {
    **dict.fromkeys(["tf32", "disable_tqdm", "ddp_find_unused_parameters", "ddp_broadcast_buffers"], bool),
    **dict.fromkeys(["torch_empty_cache_steps", "dataloader_prefetch_factor", "ddp_bucket_cap_mb", "data_seed"], int),
    **dict.fromkeys(["num_completions_to_print", "eval_accumulation_steps"], int),
    **dict.fromkeys(["neftune_noise_alpha", "router_aux_loss_coef"], float),
    **dict.fromkeys(["label_names", "include_for_metrics"], list[str]),
    "ddp_static_graph": bool,
}


def refuse_unsupported(args: object) -> None:
    """Raise InputError, naming every option that is set to something Tandem does not do."""
    problems = [
        f"{name}: {getattr(args, name)!r:.80} is not supported. Remove it, or set it to {accepted[0]!r}."
        for name, accepted in REFUSED.items()
        if getattr(args, name) not in accepted
    ]
    if problems:
        raise InputError("\n".join(problems))


def notices(args: object) -> list[str]:
    """List a note for each thing that will not happen, however many options ask for it."""
    asked: dict[str, list[str]] = {}
    if vars(args)["optim"] in _SMALL_ADAMW:
        asked["plain AdamW runs, with float32 state that is not paged: 8 bytes for each trained weight"] = ["optim"]
    for name, (quiet, notice) in NOTICED.items():
        if getattr(args, name) not in quiet:
            asked.setdefault(notice, []).append(name)
    return [f"{', '.join(names)}: {notice}." for notice, names in asked.items()]
