"""Puts adapters on a base model, which is never whole in float32 for that unless its checkpoint is."""

from typing import Any

import torch

from tandem.config.model import LoraConfig
from tandem.errors import InputError
from tandem.model import lora
from tandem.model.quantization import quantized_by
from tandem.model.sharding.placeholders import reader_of, value_of
from tandem.model.storage import Storage, store_weights


def with_lora(
    model: Any, config: LoraConfig, seed: int, device: torch.device | None = None, *, train_vision: bool = False
) -> Any:
    """Add the adapters that `[lora]` describes. Under `train_vision` the vision tower gets them too."""
    lora.check_targets(model, config.target_modules)
    settings = lora.peft_config(config)
    lora.aim_targets(settings, model, train_vision)
    return with_adapters(model, settings, seed, device)


def with_adapters(model: Any, peft_config: Any, seed: int, device: torch.device | None = None) -> Any:
    """Add adapters, which are the same however the base is stored. If they need its values, it moves to `device`."""
    if quantized_by(model) and lora.changes_base_weights(peft_config):
        raise InputError(
            f"peft_config: init_lora_weights={peft_config.init_lora_weights!r} changes the base model, which is in "
            "4 bits. Remove it."
        )
    if lora.starts_from_base_weights(peft_config) or not any(map(reader_of, model.parameters())):
        store_weights(model, Storage("all"), device, value_of)  # or peft would make 16-bit adapters for a 16-bit model
    return lora.add_adapters(model, peft_config, seed)
