"""Saves a model or its adapters in Hugging Face's format, one tensor at a time.

`weights` gives each value. So the model itself needs no weights, and the values may come from other ranks.
"""

import copy
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from tandem.kernels.compact import widened
from tandem.model.lora import has_adapters, without_wrapper
from tandem.model.merging import merged_into
from tandem.model.quantization import MERGED_MARK, quantized_by
from tandem.model.sharding.placeholders import WeightReader, copy_modules, weights_of
from tandem.trainer.shards import Shards
from tandem.trainer.stacking import stack_on

FILE_BYTES = 5 * 10**9
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def checkpoint_shapes(model: Any) -> dict[str, Tensor]:
    """Return what `checkpoint_tensors` yields, on the meta device."""
    return {name: tensor.to("meta") for name, tensor in checkpoint_tensors(model, _shapes_of(model))}


def checkpoint_tensors(model: Any, weights: WeightReader) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a saved model, with any adapters merged.

    A tied weight comes once, unless an adapter has made the two differ.
    """
    plain = without_wrapper(model)
    shapes = dict(_merged(model, _shapes_of(model)))
    converted = revert_weight_conversion(plain, dict(shapes))
    if all(converted.get(name) is tensor for name, tensor in shapes.items()):
        yield from _merged(model, weights)
        return
    for _, layer in itertools.groupby(_merged(model, weights), key=lambda entry: _layer_of(entry[0])):
        for name, tensor in revert_weight_conversion(plain, dict(layer)).items():  # it may join or cut tensors
            yield name, tensor.contiguous()


def save_model(
    model: Any, tokenizer: Any, folder: Path, weights: WeightReader | None = None, *, dtype: torch.dtype = torch.float32
) -> None:
    """Write a folder for `from_pretrained`, with any adapters merged. The model is left as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    _save_configs(model, folder, dtype)
    _copy_companions(without_wrapper(model), tokenizer, folder)
    tokenizer.save_pretrained(folder)
    for earlier in folder.iterdir():
        if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", earlier.name):
            earlier.unlink()
    like = {name: one.to(dtype) if one.is_floating_point() else one for name, one in checkpoint_shapes(model).items()}
    shards = Shards(like, FILE_BYTES)
    save = shards.save_one_by_one if has_adapters(model) else shards.save  # or a small base would be whole in float32
    save(checkpoint_tensors(model, weights or weights_of(model)), folder)


def save_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write all that describes a model but its weights: its configs, that of its adapters, and the tokenizer."""
    _save_configs(model, folder, torch.float32)
    _copy_companions(without_wrapper(model), tokenizer, folder)
    tokenizer.save_pretrained(folder)
    if has_adapters(model):
        model.active_peft_config.save_pretrained(str(folder))


def save_adapter(model: Any, folder: Path, weights: WeightReader) -> None:
    """Write just the adapters, as a folder for peft."""
    import peft  # slow to import

    state = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    options = {"save_embedding_layers": _needs_own_embeddings(without_wrapper(model))}
    parts = [peft.get_peft_model_state_dict(model, dict(state), adapter, **options) for adapter in model.peft_config]
    wanted = {id(tensor) for part in parts for tensor in part.values()}
    names = {weight: name for name, weight in model.named_parameters()}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(state[key]) in wanted:
            state[key] = (widened(weights(names[tensor])) if tensor in names else tensor).cpu()
    model.save_pretrained(str(folder), state_dict=state, **options)
    if earlier := merged_into(without_wrapper(model)):
        stack_on(earlier, folder)


@torch.no_grad()
def _merged(model: Any, weights: WeightReader) -> Iterator[tuple[str, Tensor]]:
    """By the names in the model without adapters."""
    names = {weight: name for name, weight in model.named_parameters()}
    plain = without_wrapper(model)
    unsaved = set(plain.state_dict(keep_vars=True).values())

    def walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if _is_adapted(module):
            layer = copy_modules(
                module, lambda name, _: nn.Parameter(widened(weights(names[module.get_parameter(name)])).clone())
            )
            yield from _merge(layer).state_dict(prefix=prefix).items()
            return
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor in unsaved:
                unsaved.remove(tensor)
                yield prefix + name, widened(weights(names[tensor])) if tensor in names else tensor
        for name, child in module.named_children():
            yield from walk(child, f"{prefix}{name}.")

    yield from walk(plain, "")


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "base_layer") or hasattr(module, "unload_and_optionally_merge_module")


def _merge(layer: Any) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()


def _needs_own_embeddings(plain: Any) -> bool:
    """Whether they are adapted or resized. Left to find that out, peft would ask the hub at every save."""
    if hasattr(plain.get_input_embeddings(), "base_layer") or hasattr(plain.get_output_embeddings(), "base_layer"):
        return True
    try:
        base = AutoConfig.from_pretrained(plain.name_or_path, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):  # it was not loaded from files
        return False
    return base.get_text_config().vocab_size != plain.config.get_text_config().vocab_size


def _shapes_of(model: Any) -> WeightReader:
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    return lambda name: torch.empty(shapes[name], device="meta")


def _layer_of(name: str) -> str:
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def _copy_companions(plain: Any, tokenizer: Any, folder: Path) -> None:
    """Copy what else the original needs in order to load: its processor's settings, and the code that it names."""
    try:
        original = Path(cached_file(plain.name_or_path, "config.json", local_files_only=True)).parent
    except (OSError, TypeError, ValueError):  # it was not loaded from files
        return
    names = [path.name for path in original.glob("*.py")] if getattr(plain.config, "auto_map", None) else []
    if plain.config.get_text_config() is not plain.config:
        names += [*PROCESSOR_FILES, *["chat_template.json"] * (not tokenizer.chat_template)]
    for name in names:
        if (original / name).is_file() and original.resolve() != folder.resolve():
            shutil.copyfile(original / name, folder / name)


def _save_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
    plain = without_wrapper(model)
    config = copy.deepcopy(plain.config)
    generation = plain.generation_config
    vars(config).pop(MERGED_MARK, None)
    if quantizer := quantized_by(model):
        setattr(config, MERGED_MARK, quantizer)
    config.architectures = [type(plain).__name__]
    for settings in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        settings.dtype = dtype
    if _is_adapted(plain.get_input_embeddings()) or _is_adapted(plain.get_output_embeddings()):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    try:
        generation.validate(strict=True)
    except ValueError:  # transformers loads contradictory sampling settings, but refuses to save them
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = GenerationConfig(**{name: getattr(generation, name) for name in names})
    config.save_pretrained(folder)
    generation.save_pretrained(folder)
