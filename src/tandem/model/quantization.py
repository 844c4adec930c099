"""QLoRA: puts the linear layers of a frozen base model in NF4, or takes over those that bitsandbytes has loaded."""

import functools
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.kernels.nf4 import BLOCK
from tandem.model import lora
from tandem.model.loaded import loaded
from tandem.model.merging import MERGED_MARK
from tandem.model.sharding.placeholders import lazy_parameter, reader_of
from tandem.model.storage import in_nf4, nf4_layers, nf4_matrix

LOADER_ATTRIBUTES = ("is_quantized", "is_loaded_in_4bit", "is_4bit_serializable", "quantization_method", "hf_quantizer")


def quantized_by(model: Any) -> str | None:
    """Say who chose the 4-bit weights of this model: "tandem" or "bitsandbytes". None if it has none."""
    return loaded(model).quantized_by


def quantize(model: Any, config: ModelConfig, device: torch.device) -> Any:
    """Carry out `model.quantize` in place, on that device. A lazy weight is quantized when it is read."""
    plain = lora.without_wrapper(model)
    if getattr(plain, "is_quantized", False):
        _take_over(plain)
    if not config.quantize or quantized_by(model):
        return model
    if getattr(plain.config, MERGED_MARK, False):
        raise InputError(
            f"model.quantize: {config.name} is a 4-bit model with an adapter merged in, and quantizing it again would "
            "round that adapter away. Remove model.quantize, or go on with the run that trained it."
        )
    for layer in nf4_layers(model):
        lazy = reader_of(layer.weight)
        read = functools.partial(in_nf4, lazy or layer.weight.detach, isinstance(layer, Conv1D), device)
        layer.weight = lazy_parameter(layer.weight, read) if lazy else nn.Parameter(read(), requires_grad=False)
        layer.weight.requires_grad_(False)
    loaded(plain).quantized_by = "tandem"
    return model


def check_bitsandbytes(key: str, settings: Any) -> None:
    """Raise InputError unless a quantization config of `transformers` asks for NF4."""
    if not getattr(settings, "load_in_4bit", False) or settings.bnb_4bit_quant_type != "nf4":
        raise InputError(
            f"{key}: of all quantized models, only those in NF4 can be trained. Use "
            'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), or the full-precision model.'
        )


def _take_over(plain: Any) -> None:
    """Turn bitsandbytes' layers into plain ones, with the same codes and scales."""
    check_bitsandbytes("model", getattr(plain.config, "quantization_config", None))
    import bitsandbytes  # it has loaded this model
    import peft

    for parent in list(plain.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, bitsandbytes.nn.Linear4bit):
                setattr(parent, name, _plain_layer(child))
                if isinstance(parent, peft.tuners.lora.LoraLayer):
                    parent.__class__ = peft.tuners.lora.Linear
                    parent.is_target_conv_1d_layer = False
    for name in (*LOADER_ATTRIBUTES, "hf_device_map"):
        vars(plain).pop(name, None)
    del plain.config.quantization_config
    loaded(plain).quantized_by = "bitsandbytes"


def _plain_layer(layer: Any) -> nn.Module:
    from bitsandbytes.functional import dequantize_blockwise

    layer.state_dict()  # which undoes the repacking that it does for inference on some processors
    state = layer.weight.quant_state
    if state.blocksize % BLOCK:
        raise InputError(f"model: its 4-bit blocks have {state.blocksize} weights. Load it with blocks of {BLOCK}.")
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    rows, columns = state.shape
    scales = scales.float().repeat_interleave(state.blocksize // BLOCK)[: -(-rows * columns // BLOCK)]
    matrix = nf4_matrix(layer.weight.data.view(torch.uint8).flatten(), scales, state.shape)
    was_transposed = getattr(layer, "source_cls", None) is Conv1D
    with torch.device("meta"):
        plain = Conv1D(rows, columns) if was_transposed else nn.Linear(columns, rows)
    plain.weight = nn.Parameter(matrix.T if was_transposed else matrix, requires_grad=False)
    plain.bias = layer.bias
    return plain.train(layer.training)
