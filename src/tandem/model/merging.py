"""Adds a saved LoRA adapter into the weights of its base model."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.kernels.compact import widened
from tandem.model.loaded import Adapter, loaded
from tandem.model.storage import in_nf4, nf4_layers
from tandem.model.towers import from_text_only, tower_pattern, towers_of

MERGED_MARK = "merged_into_nf4"  # in the config.json of a model that is a 4-bit base plus an adapter
NF4_NOTE = "base_is_nf4.txt"  # beside an adapter that names a full-precision model, but was trained on it in 4 bits
_EMBEDDING = re.compile(r"\b(embed_tokens|embed_in|word_embeddings|wte|lm_head)(\.base_layer)?\.weight$")


def _weights(adapter: ModelConfig) -> dict[str, Tensor]:
    import peft  # slow to import

    if Path(adapter.name).is_dir() and not any(Path(adapter.name).glob("adapter_model.*")):  # peft would ask the hub
        raise InputError(f"model.name: the adapter {adapter.name} has no adapter_model.safetensors. Save it again.")
    return peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision)


def saved_vocabulary(adapter: ModelConfig) -> int | None:
    """The rows of the embedding that an adapter brings along, as one does whose training added tokens."""
    return next((len(weight) for name, weight in _weights(adapter).items() if _EMBEDDING.search(name)), None)


def round_to_nf4(model: Any) -> None:
    """Give a float32 model the values that it has in NF4. It stays in float32, and can be trained."""
    for layer in nf4_layers(model):
        rounded = in_nf4(layer.weight.detach, isinstance(layer, Conv1D), layer.weight.device)
        layer.weight.data = widened(rounded).contiguous()
    setattr(model.config, MERGED_MARK, "tandem")


def merge_adapter(model: Any, adapter: ModelConfig) -> Any:
    """Change a model in place into what the adapter makes of it: a plain, trainable model."""
    import peft

    settings = peft.LoraConfig.from_pretrained(adapter.name, revision=adapter.revision)
    weights = {from_text_only(model, name): tensor for name, tensor in _weights(adapter).items()}
    if isinstance(settings.target_modules, set):
        settings.target_modules = {from_text_only(model, target) for target in settings.target_modules}
    towers = {path.rpartition(".")[2] for path in towers_of(model)}
    if not settings.exclude_modules and all(towers.isdisjoint(name.split(".")) for name in weights):
        settings.exclude_modules = tower_pattern(model)  # it was made without them
    trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # they are about the cases that are handled here
        vocabulary = saved_vocabulary(adapter)
        if vocabulary not in (None, len(model.get_input_embeddings().weight)):
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        wrapped = peft.PeftModel(model, settings)
        _load_all(wrapped, weights, adapter.name)
        # peft renames old keys as it loads them, so its own names are the ones that a later adapter will have.
        weights = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=vocabulary is not None)
        _untie_if_adapted(model)
        model = wrapped.merge_and_unload()
    for name, weight in model.named_parameters():
        weight.requires_grad_(trainable.get(name, True))
    loaded(model).merged += (Adapter(settings, weights),)
    model.name_or_path = adapter.name
    model.config.name_or_path = adapter.name
    return model.eval()


def _load_all(wrapped: Any, weights: dict[str, Tensor], adapter: str) -> None:
    """Load the adapter's tensors. peft itself passes over those that it cannot place, and those that are missing."""
    import peft

    for name, place in peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).items():
        if name in weights and weights[name].shape != place.shape:
            raise InputError(
                f"model.name: in the adapter {adapter}, {name} has the shape {tuple(weights[name].shape)}, but the "
                f"rank and the base model in its adapter_config.json ask for {tuple(place.shape)}. Correct it."
            )
    report = peft.set_peft_model_state_dict(wrapped, weights)
    missing = [name for name in report.missing_keys if ".lora_" in name]
    # peft saves a whole layer that it has trained under further names, which it does not read.
    extra = [name for name in report.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", name)]
    if missing or extra:
        fault = f"it lacks {missing[0]}" if missing else f"that has no place for {extra[0]}"
        raise InputError(
            f"model.name: the adapter {adapter} does not fit its base model: {fault}. "
            "Check base_model_name_or_path in its adapter_config.json."
        )


def _untie_if_adapted(model: Any) -> None:
    """An adapter on the embedding or the head changes only that one, though the two share a weight."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(hasattr(layer, "base_layer") or hasattr(layer, "original_module") for layer in layers):
        head = getattr(layers[1], "base_layer", layers[1])
        if not hasattr(head, "original_module"):
            head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
