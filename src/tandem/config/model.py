"""The `[model]` and `[lora]` sections of the config."""

from typing import Any, Literal

from pydantic import field_validator

from tandem.config.section import Location, Positive, Section, SmallCount


class ModelConfig(Section):
    """The model to train."""

    name: Location
    """Train this model or LoRA adapter. Give a hub name or a folder."""
    revision: str = "main"
    """Use this branch, tag or commit of a model on the hub."""
    base_revision: str | None = None
    """If `name` is an adapter, use this revision of its base model. The default is the one that it names."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type; `auto` is float32 on a CPU and bfloat16 on a GPU. Trained weights stay float32."""
    quantize: Literal["nf4"] | None = None
    """Set this to `nf4` to hold the frozen linear layers in 4 bits (QLoRA). It needs `[lora]`."""
    kernels: Literal["auto", "exact", "stock"] = "auto"
    """`auto` uses the exact kernels [if it can](models.md#which-models-are-exact), and otherwise PyTorch's own."""
    processor_args: dict[str, Any] = {}
    """Settings for the image processor, such as its image size. They take the place of the model's own."""
    train_vision: bool = False
    """Whether the vision tower and its projector are trained too. With `[lora]`, they then get adapters."""

    def dtype_on(self, *, gpu: bool) -> str:
        """The compute type on this kind of device, with `auto` resolved."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if gpu else "float32"


class LoraConfig(Section):
    """Trains low-rank adapters instead of the weights."""

    rank: SmallCount = 16
    """Each adapter has this rank."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha / rank`. The default is twice the rank."""
    target_modules: list[str] | None = None
    """Adapt the layers with these names. The default, `all-linear`, is every linear layer but the output head."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _peft_spelling(cls, names: Any) -> Any:
        return None if names in ("all-linear", ["all-linear"]) else names
