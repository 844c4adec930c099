"""The options of TRL that have no counterpart in Tandem, and get a notice or a refusal. The rest have no effect."""

from typing import Any

from tandem.errors import InputError
from tandem.trl.options import Options

_ADAMW = ("adamw_torch_fused", "adamw_torch")
_SMALL_ADAMW = (
    *("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "adamw_torch_4bit"),
    *("paged_adamw_8bit", "paged_adamw_32bit"),
)
_NO_FLOAT16 = "Tandem computes in bfloat16 on a GPU that has it, and otherwise in float32"

# These cannot change the result, but whoever sets one waits for something to happen.
NOTICED = {
    "log_completions": "completions are not printed; they go to rollouts/, and to wandb if it is in use",
    "log_completions_hub_repo": "completions are not uploaded",
    "fp16": _NO_FLOAT16,
    "fp16_full_eval": _NO_FLOAT16,
    "vllm_sampling_params": "it is not read; samples follow temperature, top_p, top_k and min_p of GRPOConfig",
    "trust_remote_code": "only the model code in transformers is run",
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


def refuse_unsupported(args: Options) -> None:
    """Raise InputError, naming every option that is set to something Tandem does not do."""
    problems = [
        f"{name}: {getattr(args, name)!r:.80} is not supported. Remove it, or set it to {accepted[0]!r}."
        for name, accepted in REFUSED.items()
        if getattr(args, name) not in accepted
    ]
    if problems:
        raise InputError("\n".join(problems))


def notices(args: Options) -> list[str]:
    """List a note for each thing that will not happen, however many options ask for it."""
    asked: dict[str, list[str]] = {}
    if args.optim in _SMALL_ADAMW:
        asked["plain AdamW runs, with float32 state that is not paged: 8 bytes for each trained weight"] = ["optim"]
    for name, notice in NOTICED.items():
        if getattr(args, name):
            asked.setdefault(notice, []).append(name)
    return [f"{', '.join(names)}: {notice}." for notice, names in asked.items()]
