"""Saves a model or its adapters in Hugging Face's format, one tensor at a time.

`weights` gives each value. So the model itself needs no weights, and the values may come from other ranks.
"""

import copy
import itertools
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from tandem.kernels.compact import widened
from tandem.model.loaded import Adapter, loaded
from tandem.model.lora import has_adapters, without_wrapper
from tandem.model.quantization import MERGED_MARK, quantized_by
from tandem.model.sharding.placeholders import WeightReader, copy_modules, weights_of
from tandem.trainer.shards import Shards, save_tensors
from tandem.trainer.stacking import can_stack, stacked

logger = logging.getLogger(__name__)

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
    _save_description(model, tokenizer, folder, dtype)
    for earlier in folder.iterdir():
        if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", earlier.name):
            earlier.unlink()
    like = {name: one.to(dtype) if one.is_floating_point() else one for name, one in checkpoint_shapes(model).items()}
    file_bytes = FILE_BYTES // 8 if has_adapters(model) else FILE_BYTES  # a file of a narrow base is new memory
    Shards(like, file_bytes).save(checkpoint_tensors(model, weights or weights_of(model)), folder)


def save_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write all that describes a model but its weights: its configs, that of its adapters, and the tokenizer."""
    _save_description(model, tokenizer, folder, torch.float32)
    if has_adapters(model):
        model.active_peft_config.save_pretrained(str(folder))


def save_adapter(model: Any, folder: Path, weights: WeightReader, *, dtype: torch.dtype = torch.float32) -> None:
    """Write a folder for peft, with the adapter that is being trained and any that the model was started from."""
    adapter = _trained_adapter(model, weights)
    record = loaded(model)
    if record.base and record.merged and all(map(can_stack, [*record.merged, adapter])):
        adapter = stacked([*record.merged, adapter])
        adapter.settings.base_model_name_or_path = record.base.name
        adapter.settings.revision = None if record.base.revision == "main" else record.base.revision
    elif record.merged:
        logger.warning(
            f"The new adapter cannot be joined with {adapter.settings.base_model_name_or_path}, because one of them "
            "is more than plain LoRA. Outside Tandem, merge that one into its base model before loading the new one."
        )
    kind = type(without_wrapper(model))
    by_class = {"base_model_class": kind.__name__, "parent_library": kind.__module__}  # for peft's AutoPeftModel
    adapter.settings.inference_mode = True
    adapter.settings.save_pretrained(str(folder), auto_mapping_dict=None if adapter.settings.task_type else by_class)
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in adapter.weights.items()}
    save_tensors(tensors, folder / "adapter_model.safetensors")


def _trained_adapter(model: Any, weights: WeightReader) -> Adapter:
    """Read the tensors that peft would save, and no others."""
    import peft  # slow to import

    names = {weight: name for name, weight in model.named_parameters()}
    state = model.state_dict(keep_vars=True)
    embeddings = _needs_own_embeddings(without_wrapper(model))
    wanted = peft.get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=embeddings)
    values = {key: widened(weights(names[tensor])) if tensor in names else tensor for key, tensor in wanted.items()}
    return Adapter(copy.deepcopy(model.active_peft_config), {key: value.cpu() for key, value in values.items()})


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


def _save_description(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype) -> None:
    """Write all the files of a model but its weights."""
    plain = without_wrapper(model)
    config = copy.deepcopy(plain.config)
    vars(config).pop(MERGED_MARK, None)
    if quantizer := quantized_by(model):
        setattr(config, MERGED_MARK, quantizer)
    config.architectures = [type(plain).__name__]
    for settings in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        settings.dtype = dtype
    if _is_adapted(plain.get_input_embeddings()) or _is_adapted(plain.get_output_embeddings()):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    # `save_pretrained` would refuse the contradictory sampling settings that some checkpoints have.
    plain.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    _copy_companions(plain, tokenizer, folder)
    tokenizer.save_pretrained(folder)
