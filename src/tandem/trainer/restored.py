"""The model of a checkpoint, without a trainer. Its weights are read one at a time, as they are saved again."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tandem.config.adapters import ADAPTER_CONFIG, saved_base
from tandem.config.model import LoraConfig, ModelConfig
from tandem.errors import InputError
from tandem.model import loading, lora
from tandem.model.base import with_adapters, with_lora
from tandem.model.merging import MERGED_MARK
from tandem.model.quantization import quantize
from tandem.model.sharding.lazy import load_lazily
from tandem.model.sharding.placeholders import weights_of
from tandem.model.towers import from_text_only, tower_prefixes
from tandem.trainer import export
from tandem.trainer.state import SavedWeights

logger = logging.getLogger(__name__)


class RestoredModel:
    """The model that a run started from, with the trained weights of one of its checkpoints."""

    def __init__(self, start: ModelConfig, adapters: LoraConfig | None, tensors: Path, settings: Path | None) -> None:
        """`settings` is what `export.save_settings` wrote, in a run whose config does not describe its model fully."""
        self._trained = SavedWeights(tensors)
        self._tokenizer = tokenizer_of_run(start, settings)
        if base := saved_base(settings):
            start = ModelConfig(name=str(base))
        self._model = quantize(load_lazily(start), start, torch.device("cpu"))
        if settings and (settings / ADAPTER_CONFIG).exists():
            self._model = with_adapters(self._model, _peft_config(settings, bool(base)), seed=0)
        elif adapters:
            self._model = with_lora(self._model, adapters, seed=0, train_vision=start.train_vision)
        self._starting = weights_of(self._model)
        loading.take_saved_processor(self._model, settings)
        if settings:
            lora.without_wrapper(self._model).generation_config = GenerationConfig.from_pretrained(settings)
        # Runs of earlier releases may have trained the text-only class, or have adapters on a tower.
        self._saved_as = {from_text_only(self._model, name): name for name in self._trained.shapes}
        weights = dict(self._model.named_parameters())
        towers = tower_prefixes(self._model)
        for name, saved in self._saved_as.items():
            shape = self._trained.shapes[saved]
            fits = weights[name].shape == shape if name in weights else name.startswith(towers)
            if not fits:
                raise InputError(
                    f"The checkpoint has a weight {name} of shape {tuple(shape)}, which {start.name} has not: a script "
                    "changed the model. Resume the run with that script, and call `save_model` there."
                )
        quantizer = settings and getattr(AutoConfig.from_pretrained(settings), MERGED_MARK, None)
        if quantizer == "bitsandbytes" and not base:
            logger.warning(
                f"The run has not kept its 4-bit base, so {start.name} is quantized anew. With double quantization or "
                "skipped modules, that differs a little from the one that the script loaded. Its model/ has that one."
            )

    def save_model(self, folder: Path, dtype: str) -> None:
        """Write a folder for `from_pretrained`, with any adapters merged in float32 first."""
        export.save_model(self._model, self._tokenizer, folder, self._weight, dtype=getattr(torch, dtype))

    def save_adapter(self, folder: Path, dtype: str) -> None:
        """Write a folder for `peft.PeftModel.from_pretrained`."""
        export.save_adapter(self._model, folder, self._weight, self._tokenizer, dtype=getattr(torch, dtype))

    def _weight(self, name: str) -> Tensor:
        return self._trained.read(self._saved_as[name]) if name in self._saved_as else self._starting(name)


def tokenizer_of_run(start: ModelConfig, settings: Path | None) -> Any:
    """Load the tokenizer that a run trained with."""
    if settings:  # `load_tokenizer` would take the folder for an adapter, and look for its base where that once was
        return AutoTokenizer.from_pretrained(settings, trust_remote_code=False)
    return loading.load_tokenizer(start)


def _peft_config(settings: Path, has_own_base: bool) -> Any:
    import peft  # slow to import

    config = peft.LoraConfig.from_pretrained(str(settings))
    config.base_model_name_or_path = None  # it may have moved
    config.init_lora_weights = has_own_base or config.init_lora_weights  # PiSSA has changed that base already
    return config
