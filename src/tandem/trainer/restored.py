"""The model of a checkpoint, without a trainer. Its weights are read one at a time, as they are saved again."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from tandem.config.adapters import ADAPTER_CONFIG
from tandem.config.model import LoraConfig, ModelConfig
from tandem.errors import InputError
from tandem.model import loading, lora
from tandem.model.base import with_adapters
from tandem.model.quantization import MERGED_MARK, quantize
from tandem.model.sharding.lazy import load_lazily
from tandem.model.sharding.placeholders import weights_of
from tandem.trainer import export
from tandem.trainer.state import SavedWeights

logger = logging.getLogger(__name__)


class RestoredModel:
    """The model that a run started from, with the trained weights of one of its checkpoints."""

    def __init__(self, start: ModelConfig, adapters: LoraConfig | None, tensors: Path, settings: Path | None) -> None:
        """`settings` is what `export.save_settings` wrote, in a run whose config does not describe its model fully."""
        self._trained = SavedWeights(tensors)
        self._tokenizer = loading.load_tokenizer(ModelConfig(name=str(settings)) if settings else start)
        self._model = quantize(load_lazily(start), start, torch.device("cpu"))
        if peft_config := _peft_config(start, adapters, settings):
            self._model = with_adapters(self._model, peft_config, seed=0)
        self._starting = weights_of(self._model)
        if settings:
            lora.without_wrapper(self._model).generation_config = GenerationConfig.from_pretrained(settings)
        weights = dict(self._model.named_parameters())
        for name, shape in self._trained.shapes.items():
            if name not in weights or weights[name].shape != shape:
                raise InputError(
                    f"The checkpoint has a weight {name} of shape {tuple(shape)}, which {start.name} has not: a script "
                    "changed the model. Resume the run with that script, and call `save_model` there."
                )
        self._warning = None
        if settings and not adapters and len(weights) > len(self._trained.shapes):
            self._warning = f"The frozen weights are those of {start.name}, without any change that a script made."
        if settings and getattr(AutoConfig.from_pretrained(settings), MERGED_MARK, None) == "bitsandbytes":
            self._warning = (
                f"The base is {start.name}, quantized anew. With double quantization or skipped modules, that differs "
                "a little from the one that the script loaded. The run's own model/ has that one."
            )

    def save_model(self, folder: Path, dtype: str) -> None:
        """Write a folder for `from_pretrained`, with any adapters merged in float32 first."""
        if self._warning:
            logger.warning(self._warning)
        export.save_model(self._model, self._tokenizer, folder, self._weight, dtype=getattr(torch, dtype))

    def save_adapter(self, folder: Path, dtype: str) -> None:
        """Write a folder for `peft.PeftModel.from_pretrained`."""
        export.save_adapter(self._model, folder, self._weight, dtype=getattr(torch, dtype))
        self._tokenizer.save_pretrained(folder)

    def _weight(self, name: str) -> Tensor:
        return self._trained.read(name) if name in self._trained.shapes else self._starting(name)


def _peft_config(start: ModelConfig, adapters: LoraConfig | None, settings: Path | None) -> Any:
    if settings and (settings / ADAPTER_CONFIG).exists():
        import peft  # slow to import

        config = peft.LoraConfig.from_pretrained(str(settings))
        config.base_model_name_or_path = None  # it may have moved
        return config
    return adapters and lora.peft_config(adapters, start.revision)
