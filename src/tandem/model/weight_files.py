"""Reads the tensors of a checkpoint one at a time, by their names in its files."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.kernels.compact import compact
from tandem.kernels.quantized import FP8, MXFP4

QUANTIZATIONS = ("fp8", "mxfp4")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SMALLEST_BLOCK = 32  # that the kernels decode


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

    def read(self, name: str) -> Tensor:
        """Read one tensor. It may be a view of the file, of which only what is used takes memory, or be compact."""
        if name not in self._paths:  # [experts, outputs, inputs / 32, 16] bytes stand for [experts, inputs, outputs]
            codes = self._stored(f"{name}_blocks").flatten(2)
            return compact(MXFP4.packed(codes, self._stored(f"{name}_scales"), MXFP4.BLOCK).T)
        values = self._stored(name)
        if self._quantization and values.itemsize == 1:
            if values.dtype != torch.float8_e4m3fn or f"{name}_scale_inv" not in self._paths:
                raise InputError(f"model.name: {name} is neither FP8 with scales nor MXFP4. Choose another checkpoint.")
            return _in_fp8(values, self._stored(f"{name}_scale_inv"), self._quantization.get("weight_block_size"))
        return values

    def like(self, name: str) -> Tensor:
        """Return a tensor of the same shape on the meta device, without reading any values."""
        if name in self._paths:
            return torch.empty(self._stored(name).shape, device="meta")
        experts, outputs, blocks = self._stored(f"{name}_scales").shape
        return torch.empty(experts, blocks * MXFP4.BLOCK, outputs, device="meta")

    def _stored(self, key: str) -> Tensor:
        path = self._paths[key]
        if path.suffix != ".safetensors":
            return load_state_dict(str(path))[key]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)


def _in_fp8(codes: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """Join codes with one scale for each block, or one for each matrix. The last blocks may be cut short."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    *_, rows, columns = codes.shape
    if not block or scales.ndim < 2:
        block, scales = [rows, 1 << (columns - 1).bit_length()], scales.reshape(*codes.shape[:-2], 1, 1)
    scales = scales.repeat_interleave(block[0], -2)[..., :rows, :]
    if columns % SMALLEST_BLOCK == 0 and block[1] >= SMALLEST_BLOCK and block[1].bit_count() == 1:
        return compact(FP8.packed(codes, scales, block[1]))
    return codes.float() * scales.repeat_interleave(block[1], -1)[..., :columns]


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
