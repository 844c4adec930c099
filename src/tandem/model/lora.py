"""LoRA through peft. Adapters stay unmerged, so the generator and the trainer compute the same thing."""

from typing import Any

import torch

from tandem.config.adapters import check_options
from tandem.config.model import LoraConfig
from tandem.errors import InputError
from tandem.model.loaded import loaded
from tandem.model.towers import tower_pattern, towers_of

# The names of a mixture's stacks of experts, and those that their parts have as layers in checkpoints.
EXPERT_STACKS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "up_proj": (), "down_proj": ("w2",)}
# peft refuses an adapter on the output layer of their mixers, because their fused kernels would skip it.
FUSED_MIXERS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def peft_config(config: LoraConfig) -> Any:
    """Translate `[lora]` into peft's config."""
    import peft  # slow to import

    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=config.target_modules or "all-linear",
    )


def aim_targets(settings: Any, model: Any, train_vision: bool = False) -> None:
    """Change peft's config so that its targets reach a mixture's experts, which peft may miss, and no frozen tower."""
    excluded = [tower_pattern(model, train_vision)]
    if settings.target_modules == "all-linear" and model.config.model_type in FUSED_MIXERS:
        excluded.append(r".*\.out_proj")
    settings.exclude_modules = "|".join(filter(None, excluded)) or None
    endings = None if isinstance(settings.target_modules, str) else tuple(f".{one}" for one in settings.target_modules)
    reached = {stack for path, stack in _expert_paths(model).items() if not endings or f".{path}".endswith(endings)}
    settings.target_parameters = sorted(reached) or None
    if any(stack.endswith("gate_up_proj") for stack in reached):  # it is two layers, as peft counts it too
        settings.rank_pattern[r".*\.experts\.gate_up_proj"] = 2 * settings.r
        settings.alpha_pattern[r".*\.experts\.gate_up_proj"] = 2 * settings.lora_alpha


def _expert_paths(model: Any) -> dict[str, str]:
    """Map each path by which a stack of the text model's experts can be named to the stack's own."""
    text = set(model.get_decoder().parameters())
    paths: dict[str, str] = {}
    for name, weight in model.named_parameters():
        owner, _, stack = name.rpartition(".")
        if weight in text and weight.ndim == 3 and owner.endswith(".experts") and stack in EXPERT_STACKS:
            paths |= {f"{owner}.{part}": name for part in (stack, *EXPERT_STACKS[stack])}
    return paths


def absent_targets(model: Any, targets: Any) -> list[str]:
    """List the targets that name no layer. peft passes over them if another one matches."""
    paths = [f".{name}" for name, _ in [*model.named_modules(), *model.named_parameters()]]
    named = () if isinstance(targets, str | None) else sorted(targets)
    return [target for target in named if not any(path.endswith(f".{target}") for path in paths)]


def check_targets(model: Any, targets: Any) -> None:
    """Raise InputError for a target that names no layer."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    experts = [f".{path}" for path in _expert_paths(model)]
    if absent := [one for one in absent_targets(model, targets) if not any(p.endswith(f".{one}") for p in experts)]:
        raise InputError(f"lora.target_modules: no layer is named {absent[0]!r}. Use {', '.join(sorted(names))}.")


def check_lora(key: str, config: Any) -> None:
    """Raise InputError unless peft's config is for LoRA, with options that a saved model can hold."""
    import peft

    if not isinstance(config, peft.LoraConfig):
        raise InputError(f"{key}: adapters need a peft.LoraConfig; a {type(config).__name__} is not supported.")
    check_options(key, vars(config))
    if getattr(config, "target_modules_to_tie", None):  # peft sets it as it adds the adapters
        raise InputError(
            f"{key}: with ensure_weight_tying, an adapter on the embedding cannot be saved. Remove that option, or "
            "name the embedding in modules_to_save instead of target_modules."
        )


def add_adapters(model: Any, config: Any, seed: int) -> Any:
    """Wrap a model with new adapters, which depend on the seed alone. `config` is one of peft's."""
    import peft

    check_lora("peft_config", config)
    loaded(model).adapter_bases.clear()
    if not config.exclude_modules and _cannot_adapt_towers(model, config):
        config.exclude_modules = tower_pattern(model)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            model = peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise InputError(f"lora.target_modules: {error}") from error
    check_lora("peft_config", model.active_peft_config)
    return model


def _cannot_adapt_towers(model: Any, config: Any) -> bool:
    """Whether a target also names a module of a tower that is no plain layer, as in Gemma 4."""
    from peft.tuners.tuners_utils import check_target_module_exists

    parts = (part for path, tower in towers_of(model).items() for part in tower.named_modules(prefix=path))
    composite = (name for name, module in parts if any(True for _ in module.children()))
    return bool(config.target_modules) and any(check_target_module_exists(config, name) for name in composite)


def has_adapters(model: Any) -> bool:
    """Whether peft has wrapped the model."""
    return hasattr(model, "disable_adapter")


def without_wrapper(model: Any) -> Any:
    """Return the `transformers` model inside peft's wrapper. It still has the adapted layers."""
    return model.get_base_model() if has_adapters(model) else model


def starts_from_base_weights(config: Any) -> bool:
    """Whether adding these adapters reads the model's weights, as DoRA and PiSSA do."""
    options = ("use_dora", "modules_to_save", "trainable_token_indices", "layer_replication")
    drawn = config.init_lora_weights in (True, False, "gaussian", "orthogonal")
    return not drawn or any(getattr(config, option, None) for option in options)


def changes_base_weights(config: Any) -> bool:
    """Whether adding these adapters writes to the model's weights, as PiSSA and LoftQ do."""
    return config.init_lora_weights not in (True, False, "gaussian", "orthogonal", "eva")


def original_layers(model: Any) -> dict[torch.nn.Module, torch.nn.Module]:
    """Map each layer that peft has put in to the one that it wraps."""
    wrapped = ("base_layer", "original_module")
    return {layer: getattr(layer, name) for layer in model.modules() for name in wrapped if hasattr(layer, name)}
