"""The options of `GRPOConfig`, with TRL's names, units and defaults."""

from dataclasses import KW_ONLY, dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Any

from tandem.trl.unmapped import DEFAULTS, TYPES

if TYPE_CHECKING:
    Keywords = dict[str, Any] | None
    Names = str | list[str] | None
    Flag = bool | None
else:  # a command line gives JSON, which `GRPOConfig` parses
    Keywords = dict[str, Any] | str | None
    Names = list[str] | None  # or one name; a command line gives several
    Flag = bool  # or None; a command line may leave out its value

_Unmapped: Any = make_dataclass(
    "_Unmapped",
    [
        (name, TYPES.get(name, str | None) if value is None else type(value), field(default=value))
        for name, value in DEFAULTS.items()
    ],
    kw_only=True,
)


@dataclass
class Options(_Unmapped):
    """TRL's options. The fields below take effect. Its others are accepted where they cannot change the result."""

    output_dir: str | None = None
    _: KW_ONLY
    seed: int = 42

    model_init_kwargs: Keywords = None
    bf16: Flag = None
    use_cpu: bool = False
    disable_dropout: bool = False
    activation_checkpointing: Flag = None
    gradient_checkpointing: Flag = None

    shuffle_dataset: bool = True
    max_prompt_length: int | None = None
    chat_template_kwargs: Keywords = None
    reward_weights: list[float] | None = None

    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    steps_per_generation: int | None = None
    generation_batch_size: int | None = None
    num_iterations: int = 1
    max_tool_calling_iterations: int | None = None
    num_train_epochs: float = 3.0
    max_steps: int = -1

    num_generations: int = 8
    max_completion_length: int = 512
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

    learning_rate: float = 1e-6
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | str | None = None
    warmup_steps: float = 0
    warmup_ratio: float | None = None
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0

    logging_strategy: str = "steps"
    logging_steps: float = 10
    logging_first_step: bool = False
    eval_strategy: str = "no"
    eval_steps: float | None = None
    eval_delay: float = 0
    eval_on_start: bool = False
    num_generations_eval: int | None = None
    metric_for_best_model: str | None = None
    greater_is_better: Flag = None
    report_to: Names = "none"
    run_name: str | None = None
    project: str = "huggingface"
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    trackio_static_space_id: str | None = None
    log_unique_prompts: bool = False
    log_level: str = "passive"
    log_level_replica: str = "warning"

    save_strategy: str = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    restore_callback_states_from_checkpoint: bool = False

    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_strategy: str = "every_save"
    hub_token: str | None = field(default=None, repr=False)
    hub_private_repo: Flag = None
    hub_revision: str | None = None

    fsdp: str | None = None  # or a bool, or a list
    fsdp_config: dict[str, Any] | str | None = None
    deepspeed: dict[str, Any] | str | None = None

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
