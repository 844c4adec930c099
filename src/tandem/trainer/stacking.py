"""Joins LoRA adapters that were trained one after another into one, which peft can load on the first one's base."""

import dataclasses
import math
import re
from collections.abc import Sequence

import torch

from tandem.model.loaded import Adapter
from tandem.model.lora import changes_base_weights

_FACTOR = re.compile(r".*\.lora_[AB]\.weight")
_SPECIAL = ("rank_pattern", "alpha_pattern", "target_parameters", "use_dora", "use_bdlora")


def can_stack(adapter: Adapter) -> bool:
    """Whether this is plain LoRA: two factors of one rank for each linear layer, and nothing else."""
    is_special = changes_base_weights(adapter.settings) or any(getattr(adapter.settings, key) for key in _SPECIAL)
    return not is_special and all(map(_FACTOR.fullmatch, adapter.weights))


def stacked(adapters: Sequence[Adapter]) -> Adapter:
    """Join adapters, as B1 A1 + B2 A2 = [B1 B2] [A1; A2]. One that lacks a layer of the others gets zeros there."""
    shapes = {name: tensor.shape for adapter in adapters for name, tensor in adapter.weights.items()}
    weights = {}
    for name, (rows, columns) in sorted(shapes.items()):
        is_down = name.endswith("lora_A.weight")
        pieces = []
        for adapter in adapters:
            rank = adapter.settings.r
            zeros = torch.zeros((rank, columns) if is_down else (rows, rank))
            scale = adapter.settings.lora_alpha / (math.sqrt(rank) if adapter.settings.use_rslora else rank)
            pieces.append(adapter.weights.get(name, zeros).float() * (1.0 if is_down else scale))
        weights[name] = torch.cat(pieces, dim=0 if is_down else 1)
    rank = sum(adapter.settings.r for adapter in adapters)
    settings = dataclasses.replace(
        adapters[-1].settings,
        r=rank,
        lora_alpha=rank,  # the scales are in the weights
        use_rslora=False,
        target_modules=[name.removeprefix("base_model.model.").rsplit(".", 2)[0] for name in weights],
        exclude_modules=None,
        layers_to_transform=None,
        layers_pattern=None,
    )
    return Adapter(settings, weights)
