"""The small members of TRL's trainer that scripts use, and the reasons why the others are refused."""

from statistics import fmean
from typing import Any

from transformers import trainer_pt_utils

from tandem.errors import InputError
from tandem.trl.accelerator import Accelerator, NoSuchMember
from tandem.trl.config import GRPOConfig
from tandem.trl.events import Events
from tandem.types import Metrics

_REASONS = {
    "Tandem has its own loop, loss and batching; choose among them with the options of GRPOConfig": """
        compute_loss training_step prediction_step evaluation_loop compute_loss_context_manager get_batch_samples
        autocast_smart_context_manager set_initial_training_values get_total_train_batch_size get_sp_size get_cp_size
        get_tp_size get_high_entropy_mask get_off_policy_mask get_gamma_weights store_flos floating_point_ops
        current_flos can_return_loss compute_loss_func label_names label_smoother model_accepts_loss_kwargs
        aux_loss_enabled _compute_loss _prepare_inputs _calculate_rewards _get_per_token_logps_and_entropies
        loss_is_scaled_for_ga _save_checkpoint""",
    "Tandem reads the rows itself, without a data loader; use train_dataset and eval_dataset": """
        get_train_dataloader get_eval_dataloader get_test_dataloader get_resumed_dataloader num_examples data_collator
        _get_train_sampler""",
    "the optimizer is Tandem's own AdamW; set it in GRPOConfig, and read learning_rate in the logs": """
        optimizer lr_scheduler create_optimizer create_scheduler create_optimizer_and_scheduler
        get_optimizer_cls_and_kwargs optimizer_cls_and_kwargs get_decay_parameter_names
        get_learning_rates get_optimizer_group""",
    "Tandem samples with its own engine; pass rollout_func, or call trainer.model.generate": """
        generation_config vllm_generation continuous_batching_config eos_token_ids chat_template environments
        environment_factories async_loop async_loop_ready_event async_loop_thread _generate _generate_single_turn
        _generate_and_score_completions""",
    "samples are judged by rewards alone; call evaluate(), or trainer.model.generate": """
        predict compute_metrics preprocess_logits_for_metrics""",
    "there is no search; make one trainer for each trial": """
        hyperparameter_search call_model_init model_init hp_name hp_search_backend""",
    "Tandem places and shards the model itself": """
        create_accelerator_and_postprocess deepspeed is_distributed_loading_by_transformers is_fsdp_xla_enabled
        is_fsdp_xla_v1_enabled is_fsdp_xla_v2_enabled is_model_parallel place_model_on_device
        gather_function""",
    "completions are not uploaded; they are in rollouts/": "commit_scheduler",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
CALLED_BY_SCRIPTS = ("predict", "hyperparameter_search", "get_learning_rates", "num_examples")  # so they may be added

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


class Members:
    """The part of `GRPOTrainer` that concerns its callbacks, its logs and its attributes."""

    args: GRPOConfig
    accelerator: Accelerator
    model: Any
    _events: Events
    _metrics: dict[str, dict[str, list[float]]]  # private in TRL, but it is how scripts add their own to the log
    is_deepspeed_enabled = False  # whatever the options say, neither library runs
    is_fsdp_enabled = False

    # They need nothing but `args`, `model`, `state` and `is_world_process_zero`.
    log_metrics = trainer_pt_utils.log_metrics
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state
    get_num_trainable_parameters = trainer_pt_utils.get_num_trainable_parameters
    metrics_format = staticmethod(trainer_pt_utils.metrics_format)

    @property
    def state(self) -> Any:
        """A `transformers.TrainerState`, with `global_step` and `log_history`."""
        return self._events.state

    @property
    def control(self) -> Any:
        """The `transformers.TrainerControl` that the callbacks share."""
        return self._events.control

    @property
    def callback_handler(self) -> Any:
        """Holds the `transformers` callbacks, in `callbacks`."""
        return self._events.handler

    @property
    def model_wrapped(self) -> Any:
        """The same as `model`."""
        return self.model

    def add_callback(self, callback: Any) -> None:
        """Add a `transformers.TrainerCallback` or a `tandem.Callback`, as an instance or a class."""
        self._events.add(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Remove a callback, or the first of a class, and return it. None if there is none."""
        return self._events.pop(callback)

    def remove_callback(self, callback: Any) -> None:
        """Remove a callback, or the first of a class."""
        self._events.pop(callback)

    def log(self, logs: Metrics, start_time: float | None = None) -> None:
        """Add an entry to `state.log_history`, and give it to the callbacks."""
        self._events.log(logs)

    def is_world_process_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        """Whether this is the first rank of its machine."""
        return self.accelerator.is_local_main_process

    def end(self) -> None:
        """Do nothing: each call of the trainer cleans up after itself."""

    def _take_metrics(self, mode: str) -> Metrics:
        """The means of what the script has added to `_metrics` since the last log."""
        added = self._metrics.get(mode, {}) if isinstance(self._metrics, dict) else {}  # a subclass may have its own
        means = {name: fmean(map(float, values)) for name, values in added.items() if values}
        added.clear()
        return means

    def __getattr__(self, name: str) -> Any:
        if name in MIRRORED:
            return getattr(self.args, MIRRORED[name])
        if name in REFUSED:
            raise NoSuchMember(f"trainer.{name}: is not supported, because {REFUSED[name]}.")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("optimizer", "lr_scheduler", "generation_config") and value is not None:
            raise InputError(f"trainer.{name}: setting it would have no effect, because {REFUSED[name]}.")
        if name in MIRRORED and "args" in vars(self):
            setattr(self.args, MIRRORED[name], value)
        else:
            super().__setattr__(name, value)


def refuse_overrides(trainer: type) -> None:
    """Raise InputError if a subclass overrides a method that would never be called."""
    for name, reason in REFUSED.items():
        if callable(getattr(trainer, name, None)) and name not in CALLED_BY_SCRIPTS:
            raise InputError(f"{trainer.__name__}.{name}: it would never be called, because {reason}.")
