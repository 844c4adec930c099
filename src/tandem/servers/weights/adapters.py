"""Decides whether vLLM or SGLang can be sent a LoRA adapter by itself.

Both pass over the parts of an adapter that they cannot place, and then sample from other weights than the trainer's.
So an adapter travels alone only where its layers are known to fit. Merged weights are slower, and always right.
"""

import logging
from contextlib import suppress
from typing import Any

import torch

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.model import loading, lora
from tandem.model.base import with_lora
from tandem.servers.clients.commands import sends_adapter

logger = logging.getLogger(__name__)

KNOWN_LAYERS = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj"}


def as_served(config: Config, model: Any = None) -> Config:
    """The config without `[lora]` if the engine must get merged weights. `model` is the trainer's, with adapters."""
    if config.generator.spec.native or not sends_adapter(config):
        return config
    obstacle = _obstacle(config, _meta_model(config) if model is None else model)
    if obstacle is None:
        return config
    logger.warning(f"lora: {config.generator.engine} gets merged weights in place of the adapter, because {obstacle}.")
    return config.model_copy(update={"lora": None})


def _obstacle(config: Config, model: Any) -> str | None:
    spec = config.generator.spec
    plain = lora.without_wrapper(model)
    stored = plain.config
    with suppress(InputError):  # a model from Python may have no files
        stored = loading.load_architecture(config.model)
        if loading.is_quantized_checkpoint(config.model):
            return "it would round its activations for the quantized base"
    if stored.get_text_config() is not stored:
        return "it may have other names for the layers of a multimodal model"
    if stored.architectures and type(plain).__name__ not in stored.architectures:
        return f"it loads a {stored.architectures[0]}, and the trainer a {type(plain).__name__}"
    if spec.max_adapter_rank and model.active_peft_config.r > spec.max_adapter_rank:
        return f"it takes none of a rank over {spec.max_adapter_rank}"
    adapted = {path for path, layer in plain.named_modules() if hasattr(layer, "base_layer")}
    for path in sorted(adapted):
        parent, _, name = path.rpartition(".")
        if name not in KNOWN_LAYERS:
            return f"it may not apply one to {path}"
        for other in spec.adapted_together.get(name, ()):
            if f"{parent}.{other}" not in adapted:
                return f"it cannot adapt {name} without {other}"
    return None


def _meta_model(config: Config) -> Any:
    """The model with its adapters, and without any weights."""
    assert config.lora is not None
    with torch.device("meta"):
        return with_lora(loading.empty_model(loading.load_architecture(config.model)), config.lora, seed=0)
