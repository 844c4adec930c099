"""Which parallel degrees a model can take. It imports no PyTorch, so a mistake is found before anything loads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tandem.config.trainer import TrainerConfig
from tandem.errors import InputError

HEADS = {"num_attention_heads": "heads", "num_key_value_heads": "KV heads"}
NEEDS_ADAPTERS = "model.quantize: weights in 4 bits cannot be trained, so the model needs adapters. Add [lora]."


@dataclass(frozen=True)
class TensorLimits:
    """The head counts of a model, each of which a tensor-parallel degree must divide."""

    name: str
    settings: Mapping[str, Any]  # the text model's part of config.json
    has_plan: bool = True  # only transformers knows of a model that has no tensor-parallel plan

    @classmethod
    def of(cls, name: str, architecture: Any) -> Self:
        """Read them from a config of `transformers`."""
        text = architecture.get_text_config()
        settings = {key: getattr(text, key, None) for key in HEADS}
        has_heads = isinstance(settings["num_attention_heads"], int)
        return cls(name, settings, has_heads and bool(getattr(text, "base_model_tp_plan", None)))

    def obstacle(self, degree: int, *, kv_heads_repeat: bool = False) -> str | None:
        """Say why the model cannot take this degree, or return None if it can."""
        if degree > 1 and not self.has_plan:
            return f"{self.name} has no tensor-parallel plan in transformers"
        for key, label in HEADS.items():
            count = self.settings.get(key)
            if not isinstance(count, int) or count % degree == 0:
                continue
            if not (kv_heads_repeat and key == "num_key_value_heads" and degree % count == 0):
                return f"{degree} does not divide the {count} {label} of {self.name}"
        return None

    def degrees(self, most: int) -> list[int]:
        """List the valid degrees up to `most`."""
        return [degree for degree in range(1, most + 1) if not self.obstacle(degree)]

    def nearest(self, degree: int, most: int | None = None) -> int:
        """Find the valid degree that is the smallest factor away from this one."""
        return min(self.degrees(most or 2 * degree), key=lambda valid: abs(math.log(valid / degree)))


def check_tensor_degree(key: str, degree: int, name: str, architecture: Any) -> None:
    """Raise InputError, naming the config key, unless a model with this `transformers` config can take the degree."""
    limits = TensorLimits.of(name, architecture)
    if degree > 1 and not limits.has_plan:
        raise InputError(
            f"{key}: {name} ({architecture.get_text_config().model_type}) has no tensor-parallel plan in transformers. "
            "Set it to 1; trainer.parallel.shard divides any model."
        )
    if obstacle := limits.obstacle(degree):
        raise InputError(f"{key}: {obstacle}. The nearest that does is {limits.nearest(degree)}.")


def check_quantized(trainer: TrainerConfig) -> None:
    """Raise InputError if a 4-bit model cannot be trained in this layout."""
    if trainer.parallel.shard > 1:
        raise InputError(
            "trainer.parallel.shard: a model in 4 bits cannot be sharded. Use trainer.parallel.replicas, or "
            "trainer.parallel.tensor to divide its weights."
        )


def check_offload(trainer: TrainerConfig) -> None:
    """Raise InputError if weights are to be offloaded without FSDP, which is what moves them."""
    if trainer.cpu_offload and trainer.parallel.shard == 1:
        raise InputError("trainer.cpu_offload: it needs trainer.parallel.shard above 1. Set that, or turn it off.")
