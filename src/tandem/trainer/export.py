"""Saves a model or its adapters in Hugging Face's format, one tensor at a time.

`weights` gives each value. So the model itself needs no weights, and the values may come from other ranks.
"""

import copy
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.core_model_loading import revert_weight_conversion

from tandem.config.adapters import BASE_NAME
from tandem.errors import InputError
from tandem.kernels.compact import widened
from tandem.model import loading
from tandem.model.loaded import Adapter, Source, loaded, sources_of
from tandem.model.lora import changes_base_weights, has_adapters, without_wrapper
from tandem.model.merging import MERGED_MARK, NF4_NOTE
from tandem.model.quantization import quantized_by
from tandem.model.sharding.lazy import unused_tensors
from tandem.model.sharding.placeholders import WeightReader, copy_modules, value_of, weights_of
from tandem.model.towers import from_text_only, tower_pattern, towers_of
from tandem.model.weight_files import WeightFiles
from tandem.system.digest import digest
from tandem.system.storage import write_folder
from tandem.trainer import model_files
from tandem.trainer.adapter_base import has_weights_of, without_adapters
from tandem.trainer.replacing import replacing
from tandem.trainer.shards import Shards, save_tensors
from tandem.trainer.stacking import can_stack, stacked

logger = logging.getLogger(__name__)

FILE_BYTES = 5 * 10**9
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
OLD_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", ".position_ids")  # no reader needs them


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
    like = checkpoint_shapes(model)
    unused = _unused_tensors(model, like)
    like = {name: one.to("meta", dtype if one.is_floating_point() else None) for name, one in (like | unused).items()}
    # A file of frozen weights is new memory, for they are stored in fewer bits.
    file_bytes = FILE_BYTES // 8 if has_adapters(model) or quantized_by(model) else FILE_BYTES
    own = checkpoint_tensors(model, weights or weights_of(model))
    tensors = itertools.chain(own, ((name, widened(one)) for name, one in unused.items()))
    with replacing(folder, [*WEIGHT_FILES, *_tokenizer_files(tokenizer)]) as new:
        _save_description(model, tokenizer, new, dtype)
        Shards(like, file_bytes).save(tensors, new)


def save_settings(model: Any, tokenizer: Any, folder: Path, weights: WeightReader | None = None) -> None:
    """Write what a checkpoint lacks of a model: its configs, that of its adapters, and the tokenizer.

    If a script has changed the frozen weights, they are saved beside `folder`, which then names them.
    """
    _save_description(model, tokenizer, folder, torch.float32)
    if has_adapters(model):
        model.active_peft_config.save_pretrained(str(folder))
    record = loaded(model)
    is_all_trained = all(weight.requires_grad for weight in model.parameters())
    if weights and not (is_all_trained or record.merged or record.quantized_by == "tandem"):
        base = without_adapters(model, weights)
        if not any(has_weights_of(source, base, may_be_resized=False) for source in record.sources[:1]):
            (folder / BASE_NAME).write_text(_saved_base(base, tokenizer, folder.parent).name, encoding="utf-8")


def save_adapter(
    model: Any,
    folder: Path,
    weights: WeightReader,
    tokenizer: Any = None,
    *,
    dtype: torch.dtype = torch.float32,
    bases: Path | None = None,
    portable: bool = False,
) -> None:
    """Write a folder for peft. On the base model that it names, it is the trained model.

    Where no model has the frozen weights, they are saved as one, in `bases` or else beside `folder`. A `portable`
    adapter names the original instead if its user will derive them from that on loading: with NF4, or as PiSSA does.
    """
    record = loaded(model)
    base = _base_of_adapter(model, weights, tokenizer, bases or folder.parent, portable)
    architecture = model.config
    with suppress(InputError):  # only a script can load it
        architecture = loading.stored_architecture(base.config) if base else architecture
    is_resized = architecture.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    adapter = _trained_adapter(model, weights, with_embeddings=is_resized or _adapts_embeddings(model))
    if base not in record.sources:
        adapter.settings.init_lora_weights = True if base else adapter.settings.init_lora_weights
    elif record.merged:
        adapter = stacked([*record.merged, adapter])
    settings = adapter.settings
    if base:
        settings.base_model_name_or_path, settings.revision = base.name, base.commit
    kind = type(without_wrapper(model))
    if type(architecture) is not type(model.config):  # a script has loaded the text-only class; the adapter fits both
        whole = loading.empty_model(architecture)
        adapter.weights.update({from_text_only(whole, name): one for name, one in adapter.weights.items()})
        settings.exclude_modules = settings.exclude_modules or tower_pattern(whole)
    elif MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None) is not kind and towers_of(model):
        # On the text-only class it would do nothing. So peft's auto classes are sent to this one, and that one fails.
        settings.task_type = None
        if base not in record.sources or not record.merged:  # a stack names its layers in full already
            settings.target_modules = set(model.base_model.targeted_module_names)

    by_class = {"base_model_class": kind.__name__, "parent_library": kind.__module__}  # for peft's AutoPeftModel
    settings.inference_mode = True
    if isinstance(settings.target_modules, set):  # its order would change with each process
        settings.target_modules = sorted(settings.target_modules)
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in adapter.weights.items()}
    with replacing(folder, [NF4_NOTE, *_tokenizer_files(tokenizer)]) as new:
        settings.save_pretrained(str(new), auto_mapping_dict=None if settings.task_type else by_class)
        save_tensors(tensors, new / "adapter_model.safetensors")
        model_files.save_generation_config(without_wrapper(model), new)
        if record.quantized_by and base in record.sources:
            how = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
            (new / NF4_NOTE).write_text(f"This adapter belongs to its base model as loaded with {how}.\n")
        if tokenizer is not None:
            model_files.save_tokenizer(model, tokenizer, new)
            model_files.save_processor(without_wrapper(model), new)


def _tokenizer_files(tokenizer: Any) -> list[str]:
    if tokenizer is None:
        return []
    return [*model_files.VOCABULARY_FILES, *tokenizer.vocab_files_names.values(), model_files.SPECIAL_TOKENS]


def _base_of_adapter(model: Any, weights: WeightReader, tokenizer: Any, bases: Path, portable: bool) -> Source | None:
    """Find or write the model that the adapter belongs to. None if a script has made it without any known files."""
    record = loaded(model)
    found, changed_at = record.adapter_bases.get(portable, (None, 0))
    if found and found.folder.exists() and found.folder.stat().st_mtime_ns == changed_at:
        return found
    is_derived = bool(record.quantized_by) or changes_base_weights(model.active_peft_config)
    if not record.sources or (is_derived and portable and not record.merged):
        return next(iter(record.sources), None)
    base = without_adapters(model, weights)
    adapted = _adapts_embeddings(model)
    can_join = not record.merged or all(map(can_stack, [*record.merged, _trained_adapter(model, weights, adapted)]))
    candidates = record.sources if can_join and not is_derived else []
    may_be_resized = not adapted and not record.merged
    found = next((one for one in candidates if has_weights_of(one, base, may_be_resized=may_be_resized)), None)
    found = found or _saved_base(base, tokenizer, bases)
    record.adapter_bases[portable] = found, found.folder.stat().st_mtime_ns
    return found


def _saved_base(base: Any, tokenizer: Any, bases: Path) -> Source:
    """Save a model under a name that follows from its weights, so that no other ever takes its place."""
    frozen = (widened(value_of(weight)) for weight in base.parameters() if not weight.requires_grad)
    folder = bases / f"base-{digest(weight.cpu().numpy().tobytes() for weight in frozen)[:8]}"
    if not folder.exists():
        logger.warning(f"The frozen weights are those of no existing model, so they are saved in {folder}. Keep it.")
        write_folder(folder, lambda partial: save_model(base, tokenizer, partial))
    return sources_of(str(folder))[0]


def _trained_adapter(model: Any, weights: WeightReader, with_embeddings: bool) -> Adapter:
    """Read the tensors that peft would save, and no others."""
    import peft  # slow to import

    names = {weight: name for name, weight in model.named_parameters()}
    state = model.state_dict(keep_vars=True)
    wanted = peft.get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=with_embeddings)
    values = {key: widened(weights(names[tensor])) if tensor in names else tensor for key, tensor in wanted.items()}
    return Adapter(copy.deepcopy(model.active_peft_config), {key: value.cpu() for key, value in values.items()})


def _unused_tensors(model: Any, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Read what the checkpoint has and `transformers` does not load, such as layers that predict several tokens."""
    for source in loaded(model).sources[:1]:
        with suppress(InputError):  # only a script can load it
            files = WeightFiles(source.config)
            names = [name for name in files.names if name not in saved and not name.endswith(OLD_BUFFERS)]
            if names and type(loading.load_architecture(source.config)) is type(model.config):
                unused = set(unused_tensors(source.config))
                return {name: files.read(name) for name in names if name in unused}
    return {}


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


def _adapts_embeddings(model: Any) -> bool:
    return any(hasattr(layer, "base_layer") for layer in (model.get_input_embeddings(), model.get_output_embeddings()))


def _shapes_of(model: Any) -> WeightReader:
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    return lambda name: torch.empty(shapes[name], device="meta")


def _layer_of(name: str) -> str:
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def _save_description(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype) -> None:
    """Write all the files of a model but its weights."""
    plain = without_wrapper(model)
    config = copy.deepcopy(plain.config)
    vars(config).pop(MERGED_MARK, None)
    if quantizer := quantized_by(model):
        setattr(config, MERGED_MARK, quantizer)
    config.architectures = [type(plain).__name__]
    if _is_adapted(plain.get_input_embeddings()) or _is_adapted(plain.get_output_embeddings()):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    model_files.save_config(plain, config, folder, dtype)
    model_files.save_generation_config(plain, folder)
    model_files.save_processor(plain, folder)
    if tokenizer is not None:
        model_files.save_tokenizer(plain, tokenizer, folder)
