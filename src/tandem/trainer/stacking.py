"""Joins a new adapter with the one that its run started from, so that peft can load the result on the base model."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tandem.model.lora import changes_base_weights
from tandem.model.merging import Merged
from tandem.trainer.shards import save_tensors

logger = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r".*\.lora_[AB]\.weight")
_SPECIAL = ("rank_pattern", "alpha_pattern", "target_parameters", "layer_replication", "use_dora")


def stack_on(earlier: Merged, folder: Path) -> None:
    """Rewrite the adapter in `folder` as one that includes the earlier ones. Its rank is the sum of theirs."""
    import peft  # slow to import

    settings = peft.LoraConfig.from_pretrained(str(folder))
    parts = [*earlier.adapters, (settings, load_file(folder / WEIGHTS))]
    if not all(_is_plain(*part) for part in parts):
        logger.warning(
            f"The new adapter cannot be joined with {settings.base_model_name_or_path}, because one of them is more "
            "than plain LoRA. Outside Tandem, merge that one into its base model before loading the new one."
        )
        return
    tensors = _stacked(parts)
    settings.r = sum(part.r for part, _ in parts)
    settings.lora_alpha = settings.r  # the scales are in the weights
    settings.use_rslora = False
    settings.target_modules = sorted({name.removeprefix("base_model.model.").rsplit(".", 2)[0] for name in tensors})
    settings.exclude_modules = None
    settings.layers_to_transform = None
    settings.layers_pattern = None
    settings.base_model_name_or_path = earlier.base.name
    settings.revision = None if earlier.base.revision == "main" else earlier.base.revision
    (folder / WEIGHTS).unlink()  # its tensors may be views of the file
    save_tensors(tensors, folder / WEIGHTS)
    settings.save_pretrained(str(folder))


def _is_plain(settings: Any, weights: dict[str, Tensor]) -> bool:
    keeps_base = not changes_base_weights(settings)
    return keeps_base and all(map(_FACTOR.fullmatch, weights)) and not any(getattr(settings, key) for key in _SPECIAL)


def _stacked(parts: list[tuple[Any, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """B1 A1 + B2 A2 is [B1 B2] [A1; A2]. A layer that only some of the adapters have gets zeros for the others."""
    shapes = {name: tensor.shape for _, weights in parts for name, tensor in weights.items()}
    stacked = {}
    for name, (rows, columns) in sorted(shapes.items()):
        is_down = name.endswith("lora_A.weight")
        pieces = []
        for settings, weights in parts:
            zeros = torch.zeros((settings.r, columns) if is_down else (rows, settings.r))
            scale = settings.lora_alpha / (math.sqrt(settings.r) if settings.use_rslora else settings.r)
            pieces.append(weights.get(name, zeros).float() * (1.0 if is_down else scale))
        stacked[name] = torch.cat(pieces, dim=0 if is_down else 1)
    return stacked
