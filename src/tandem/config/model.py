"""The `[model]` and `[lora]` sections of the config."""

from typing import Any, Literal

from pydantic import field_validator

from tandem.config.section import (
    Location,
    Positive,
    Section,
    SmallCount,
)


class ModelConfig(Section):
    """The model to train."""

    name: Location
    """A hub name or a folder, of a model or of a LoRA adapter."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    base_revision: str | None = None
    """For an adapter, the hub branch, tag or commit of the whole model under it. Unset: the one that it names."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type; `auto` is float32 on a CPU and bfloat16 on a GPU. Trained weights stay float32."""
    quantize: Literal["nf4"] | None = None
    """With `[lora]`, hold the frozen linear layers in 4 bits (QLoRA). Unset: in the checkpoint's own type."""
    kernels: Literal["auto", "exact", "stock"] = "auto"
    """`auto` takes the exact kernels where they cover the model and pass the start-up check."""

    def dtype_on(self, *, gpu: bool) -> str:
        """The compute type on this kind of device, with `auto` resolved."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if gpu else "float32"


class LoraConfig(Section):
    """Trains low-rank adapters instead of the weights."""

    rank: SmallCount = 16
    """The rank of each adapter."""
    alpha: Positive | None = None
    """Adapters are scaled by `alpha / rank`. Unset: twice the rank."""
    target_modules: list[str] | None = None
    """Names of the layers to adapt. Unset or `all-linear`: every linear layer but the output head."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _peft_spelling(cls, names: Any) -> Any:
        return None if names in ("all-linear", ["all-linear"]) else names
