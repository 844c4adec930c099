"""The record of how a model was loaded. It stays with the model, also in copies and in a script's hands."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tandem.config.model import ModelConfig


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter as peft saves it."""

    settings: Any
    weights: dict[str, Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        return self


@dataclass
class LoadedModel:
    """Where a model's weights came from, and what has been done to them besides training."""

    base: ModelConfig | None = None  # the whole model that was read
    merged: tuple[Adapter, ...] = ()  # the adapters that were then added into it
    quantized_by: str | None = None  # who chose its 4-bit weights: "tandem" or "bitsandbytes"
    sharded: Any = None  # its `ShardedWeights`, once it is divided over ranks


def loaded(model: Any) -> LoadedModel:
    """Return the record of a model, with or without peft's wrapper."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    return vars(plain).setdefault("tandem_loaded", LoadedModel())
