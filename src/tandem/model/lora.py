"""LoRA through peft. Adapters stay unmerged, so the generator and the trainer compute the same thing."""

from typing import Any

import torch

from tandem.config.model import LoraConfig
from tandem.errors import InputError


def peft_config(config: LoraConfig, revision: str = "main") -> Any:
    """Translate `[lora]` into peft's config. `revision` is the base model's."""
    import peft  # slow to import

    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=config.target_modules or "all-linear",
        revision=None if revision == "main" else revision,
    )


def absent_targets(model: Any, targets: Any) -> list[str]:
    """List the targets that name no layer. peft passes over them if another one matches."""
    paths = [f".{name}" for name, _ in [*model.named_modules(), *model.named_parameters()]]
    named = () if isinstance(targets, str | None) else sorted(targets)
    return [target for target in named if not any(path.endswith(f".{target}") for path in paths)]


def check_targets(model: Any, targets: Any) -> None:
    """Raise InputError for a target that names no layer."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    if absent := absent_targets(model, targets):
        raise InputError(f"lora.target_modules: no layer is named {absent[0]!r}. Use {', '.join(sorted(names))}.")


def add_adapters(model: Any, config: Any, seed: int) -> Any:
    """Wrap a model with new adapters, which depend on the seed alone. `config` is one of peft's."""
    import peft

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            return peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise InputError(f"lora.target_modules: {error}") from error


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
