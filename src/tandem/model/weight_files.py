"""Reads the tensors of a checkpoint one at a time, by their names in its files. FP8 and MXFP4 ones are decoded."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from tandem.config.model import ModelConfig
from tandem.errors import InputError

QUANTIZATIONS = ("fp8", "mxfp4")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # and then their negatives


def file_of(config: ModelConfig, name: str) -> Path | None:
    """Return one of a model's files, which is downloaded if need be. None if it has no such file."""
    found = cached_file(config.name, name, revision=config.revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


class WeightFiles:
    """The tensors of a checkpoint. A quantized weight counts as one, under the name that it has unquantized."""

    def __init__(self, config: ModelConfig) -> None:
        self._paths = {key: path for path in _weight_files(config) for key in _keys(path)}
        settings = json.loads(Path(cached_file(config.name, "config.json", revision=config.revision)).read_bytes())
        self._quantization = settings.get("quantization_config") or {}
        self.names = list(self._paths)
        if self._quantization:
            scales = ("_scales", "_scale_inv", "activation_scale", "input_scale")
            self.names = [key.removesuffix("_blocks") for key in self._paths if not key.endswith(scales)]

    def read(self, name: str, device: str = "cpu") -> Tensor:
        """Read one tensor. It may be a view of the file, of which only what is used takes memory."""
        if name not in self._paths:
            return _from_mxfp4(self._stored(f"{name}_blocks", device), self._stored(f"{name}_scales", device))
        values = self._stored(name, device)
        if self._quantization and values.itemsize == 1:
            if not values.is_floating_point() or f"{name}_scale_inv" not in self._paths:
                raise InputError(f"model.name: {name} is neither FP8 with scales nor MXFP4. Choose another checkpoint.")
            block = self._quantization.get("weight_block_size")
            return _from_fp8(values, self._stored(f"{name}_scale_inv", device), block)
        return values

    def _stored(self, key: str, device: str) -> Tensor:
        path = self._paths[key]
        if path.suffix != ".safetensors":
            return load_state_dict(str(path))[key].to(device)
        with safe_open(path, "pt") as file:
            return file.get_tensor(key).to(device)


def _from_fp8(values: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """Multiply by one scale for each block, or by one for the whole matrix. The last blocks may be cut short."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if block and scales.ndim > 1:
        for dim, size in zip((-2, -1), block, strict=True):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values.float() * scales


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Decode [experts, outputs, inputs / 32, 16] bytes into [experts, inputs, outputs]. bfloat16 holds them exactly."""
    levels = torch.tensor([*FP4_LEVELS, *(-level for level in FP4_LEVELS)], dtype=torch.bfloat16, device=blocks.device)
    pairs = torch.cartesian_prod(levels, levels).flip(1)  # the low half of a byte comes first
    stack = pairs.new_empty(len(blocks), blocks.shape[2] * 32, blocks.shape[1])
    for matrix, codes, exponents in () if stack.is_meta else zip(stack, blocks, scales, strict=True):
        matrix.copy_((pairs[codes.int()].flatten(2) * (exponents.float() - 127).exp2()[..., None]).flatten(1).T)
    return stack


def _weight_files(config: ModelConfig) -> list[Path]:
    for name in WEIGHT_FILES:
        if whole := file_of(config, name):
            return [whole]
        if index := file_of(config, f"{name}.index.json"):
            parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [Path(cached_file(config.name, part, revision=config.revision)) for part in parts]
    raise InputError(f"model.name: {config.name} has no {WEIGHT_FILES[0]}. Save it again with save_pretrained.")


def _keys(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(load_state_dict(str(path), map_location="meta"))
    with safe_open(path, "pt") as file:
        return file.keys()
