"""Loads a model without its weights. Each can then be read alone, so that no rank ever holds them all."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tandem.config.adapters import base_of
from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.kernels.compact import Compact, Stored, compact, raw, stored, widened, with_raw
from tandem.kernels.quantized import FP8
from tandem.model import loading
from tandem.model.sharding.placeholders import lazy_parameter
from tandem.model.weight_files import WeightFiles


def load_lazily(config: ModelConfig) -> Any:
    """Load a model whose weights are read only when asked for. An adapter is merged into its base at once."""
    if base_of(config):
        return loading.load_model(config)
    from accelerate import init_empty_weights  # slow to import

    model = loading.load_model(config, device_map="meta")
    vars(model).pop("hf_device_map", None)
    files = Parameters(WeightFiles(config), model)
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        computed = dict(type(model)(copy.deepcopy(model.config)).named_buffers(remove_duplicate=False))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, (files.read(name).clone() if name in files else computed[name]).to(buffer.dtype))

    for target, source in model.all_tied_weights_keys.items():  # as transformers does when it has the values
        both = target in files and source in files
        if both and torch.equal(files.read(target), files.read(source)):
            _assign(model, target, model.get_parameter(source))
    aliases: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(weight, []).append(name)
    for weight, names in aliases.items():
        found = next((name for name in names if name in files), None)
        if found is None:
            raise InputError(f"model.name: the files of {config.name} lack {names[0]}. Choose a complete model.")
        lazy = lazy_parameter(weight, functools.partial(files.read, found))
        for name in names:
            _assign(model, name, lazy)
    return model


def unused_tensors(config: ModelConfig) -> list[str]:
    """List the tensors in a model's files that its class has no place for."""
    return Parameters(WeightFiles(config), loading.load_model(config, device_map="meta")).unused


class Parameters:
    """Reads a model's files by the names of its parameters.

    Those may be renamed, or put together from several tensors.
    """

    def __init__(self, files: WeightFiles, model: Any) -> None:
        self._model = model
        self._shapes = model.state_dict()
        self._files = files
        self.unused: list[str] = []  # the files' tensors that the model has no place for
        renamings = [step for step in model._weight_conversions if isinstance(step, WeightRenaming)]
        converters = [step for step in model._weight_conversions if isinstance(step, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None]]] = {}
        for key in sorted(files.names, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, self._shapes)
            if name not in self._shapes and key in self._shapes:
                name = key
                pattern = None
            if name in self._shapes:
                self._sources.setdefault(name, []).append((key, pattern))
            else:
                self.unused.append(key)
        # One conversion may make several parameters, and is filed under the first.
        self._filed_under = {name: first for first in self._sources for name in self._convert(first, "meta")}

    def __contains__(self, name: str) -> bool:
        return name in self._filed_under

    def read(self, name: str) -> Tensor:
        """Read one parameter in the file's type.

        It may be a view of the file, of which only what is used takes memory.
        """
        return self._convert(self._filed_under[name], "cpu")[name]

    def _convert(self, first: str, device: str) -> dict[str, Tensor]:
        key, pattern = self._sources[first][0]
        if pattern is None:
            return {first: self._shapes[first] if device == "meta" else self._files.read(key)}
        converter = copy.deepcopy(self._converters[pattern])
        read = self._files.like if device == "meta" else self._files.read
        parts = {key: read(key) for key, _ in self._sources[first]}
        # Quantized experts are joined as they are, since each row has its own scales.
        form = stored(parts[key])
        is_joined = all(type(step) in (MergeModulelist, Concatenate) for step in converter.operations)
        stays = is_joined and all(_is_like(form, stored(part)) for part in parts.values())
        stays = stays and self._shapes[first].shape[-1] == form.shape[-1]
        for key, pattern in self._sources[first]:
            part = parts.pop(key)
            converter.add_tensor(first, key, pattern, raw(stored(part)) if stays else _plain(part))
        made = converter.convert(first, model=self._model, config=self._model.config)
        made = {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
        return {name: compact(with_raw(form, tensor)) for name, tensor in made.items()} if stays else made


def _is_like(form: Stored, other: Stored) -> bool:
    return (
        isinstance(form, FP8) and isinstance(other, FP8) and (form.columns, form.block) == (other.columns, other.block)
    )


def _plain(tensor: Tensor) -> Tensor:
    return widened(tensor) if isinstance(tensor, Compact) else tensor


def _assign(model: Any, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
