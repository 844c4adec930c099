"""The options of `GRPOConfig`, with TRL's names, units and defaults."""

from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

FLAG = {"nargs": "?", "const": True}  # on a command line, it needs no value
# The options that TRL's trainer has as attributes too.
MIRRORED = {"epsilon_low": "epsilon"} | {
    name: name
    for name in """
        beta chat_template_kwargs entropy_coef epsilon_high generation_kwargs importance_sampling_level log_completions
        log_multimodal log_unique_prompts loss_type mask_truncated_completions max_completion_length
        max_tool_calling_iterations min_p multi_objective_aggregation neftune_noise_alpha num_completions_to_print
        num_generations num_generations_eval num_iterations off_policy_mask_threshold pad_to_multiple_of
        repetition_penalty router_aux_loss_coef scale_rewards shuffle_dataset temperature top_entropy_quantile top_k
        top_p use_adaptive_entropy use_transformers_continuous_batching use_vllm vllm_gpu_memory_utilization
        vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
        vllm_importance_sampling_mode vllm_mode vllm_tensor_parallel_size""".split()  # noqa: SIM905
}


@dataclass(kw_only=True, repr=False)
class Options(TrainingArguments):
    """What TRL adds to `TrainingArguments`, and the defaults that it changes there."""

    learning_rate: float = 1e-6
    logging_steps: float = 10
    warmup_ratio: float | None = None
    bf16: bool | None = field(default=None, metadata=FLAG)
    activation_checkpointing: bool | None = field(default=None, metadata=FLAG)
    gradient_checkpointing: bool | None = field(default=None, metadata=FLAG)
    tf32: bool | None = field(default=None, metadata=FLAG)
    report_to: list[str] | None = "none"  # type: ignore[assignment]  # or one name; a command line gives several
    hub_token: str | None = field(default=None, repr=False)

    model_init_kwargs: dict[str, Any] | str | None = None
    disable_dropout: bool = False
    shuffle_dataset: bool = True
    max_prompt_length: int | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    reward_weights: list[float] | None = None
    log_unique_prompts: bool = False

    steps_per_generation: int | None = None
    generation_batch_size: int | None = None
    num_iterations: int = 1
    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int = 512
    max_tool_calling_iterations: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None

    loss_type: str = "dapo"
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    scale_rewards: str = "group"  # or a bool
    mask_truncated_completions: bool = False
    use_bias_correction_kl: bool = True
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    multi_objective_aggregation: str = "sum_then_normalize"
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    entropy_coef: float = 0.0
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    # Any other value of these gets a notice or is refused; see unmapped.py.
    log_completions: bool = False
    log_completions_hub_repo: str | None = None
    trust_remote_code: bool = False
    vllm_sampling_params: str | None = None
    vllm_structured_outputs_regex: str | None = None
    cast_lm_head_to_fp32: bool = False
    router_aux_loss_coef: float | None = None
    use_adaptive_entropy: bool = False

    # Tandem's own. With it, the sync tools of different episodes run at once, and not on the script's thread.
    tool_threads: bool = False

    # These cannot change what is learnt, and are not read.
    cache_implementation: str | None = None
    ds3_gather_for_generation: bool = True
    entropy_coef_delta: float = 0.005
    entropy_coef_max: float = 1.0
    entropy_coef_min: float = 0.0
    entropy_target: float = 0.2
    log_multimodal: bool = True
    logging_dir: str | None = None
    num_completions_to_print: int | None = None
    overwrite_output_dir: bool = False
    pad_to_multiple_of: str = "auto"
    remove_unused_columns: bool = False
    save_safetensors: bool = True
    transformers_continuous_batching_config: str | None = None
    unsloth_grpo_mini_batch: int | None = None
    unsloth_logit_chunk_multiplier: int | None = None
    unsloth_num_chunks: int | None = None
    use_liger_loss: bool = False
    use_transformers_continuous_batching: bool = False
    use_transformers_paged: bool = False
    vllm_device: str | None = None
    vllm_enable_sleep_mode: bool = False
    vllm_group_port: int = 51216
    vllm_model_impl: str = "vllm"
    vllm_server_timeout: float = 240.0
