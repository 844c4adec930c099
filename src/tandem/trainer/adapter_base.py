"""Finds the model that an adapter belongs to, by comparing the weights under the adapter with that model's files."""

import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tandem.errors import InputError
from tandem.kernels.compact import widened
from tandem.model.loaded import Source, loaded
from tandem.model.lora import original_layers, without_wrapper
from tandem.model.sharding.lazy import load_lazily
from tandem.model.sharding.placeholders import WeightReader, copy_modules, lazy_parameter, value_of
from tandem.model.towers import PEFT_PREFIX, from_text_only
from tandem.trainer.stacking import stacked

ROUNDING = 2**-7  # a script may have loaded the files in bfloat16


def without_adapters(model: Any, weights: WeightReader) -> Any:
    """Copy a model without its adapters. The copy reads each weight from `weights` when it is asked for."""
    copy = copy_modules(model, lambda name, weight: lazy_parameter(weight, functools.partial(weights, name)))
    originals = original_layers(copy)
    for parent in [module for module in copy.modules() if module not in originals]:
        for name, child in list(parent.named_children()):
            while child in originals:
                child = originals[child]
                setattr(parent, name, child)
    return without_wrapper(copy)


def has_weights_of(source: Source, base: Any, *, may_be_resized: bool) -> bool:
    """Whether the frozen weights of `base` are those of these files, plus the adapters that were merged into it.

    With `may_be_resized`, the embedding and the head may have another number of rows.
    """
    try:
        stored = load_lazily(source.config)
    except InputError:  # unless they are gone, only the script can load them, and it has to be trusted
        return (source.folder / "config.json").exists()
    theirs = dict(stored.named_parameters(remove_duplicate=False))
    merged = stacked(loaded(base).merged).weights if loaded(base).merged else {}
    ends = {base.get_input_embeddings().weight, base.get_output_embeddings().weight}
    for name, weight in base.named_parameters():
        original = theirs.get(from_text_only(stored, name))
        if original is None or original.shape != weight.shape:
            if may_be_resized and weight in ends:
                continue
            return False
        if weight.requires_grad:  # it is saved with what is trained
            continue
        expected = value_of(original).float()
        layer = name.removesuffix(".weight")
        if (first := merged.get(f"{PEFT_PREFIX}{layer}.lora_A.weight")) is not None:
            change = merged[f"{PEFT_PREFIX}{layer}.lora_B.weight"] @ first
            expected = expected + (change.T if isinstance(base.get_submodule(layer), Conv1D) else change)
        if not torch.allclose(widened(value_of(weight)).float().cpu(), expected, rtol=ROUNDING, atol=1e-6):
            return False
    return True
