"""The safetensors format, straight from and into the tensors' own memory. The library would copy them."""

import json
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field, TypeAdapter
from torch import Tensor

TYPE_CODES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
MAX_HEADER_BYTES = 2**24
MAX_DIMENSIONS = 32

_Size = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class _Entry(BaseModel):
    dtype: Literal["F32"]
    shape: Annotated[list[_Size], Field(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Size, _Size]


_JSON_OBJECT = TypeAdapter(dict[str, Any])


def write_file(path: Path, shapes: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """`shapes` describes the tensors, in order, so that they need not all be in memory."""
    header, starts = _header(shapes)
    with path.open("wb") as file:
        file.write(header)
        for (expected, described), (name, tensor) in zip(shapes.items(), tensors, strict=True):
            assert (name, tensor.shape) == (expected, described.shape)
            file.seek(len(header) + starts[name])
            file.write(_memory(tensor.to("cpu", described.dtype)))


def encode(tensors: Mapping[str, Tensor]) -> list[memoryview]:
    """The parts of a file, in order. They are views of the tensors, which must be on the CPU."""
    header, starts = _header(tensors)
    return [memoryview(header), *(_memory(tensors[name]) for name in starts)]


def decode_float32(content: np.ndarray) -> dict[str, Tensor]:
    """Views of a file's bytes. Raises ValueError unless it is well formed, and all its tensors are float32."""
    size = int.from_bytes(content[:8].tobytes(), "little")
    if size > min(len(content) - 8, MAX_HEADER_BYTES):
        raise ValueError("the header is cut short or too large")
    header = _JSON_OBJECT.validate_json(content[8 : 8 + size].tobytes())
    entries = {name: _Entry.model_validate(fields) for name, fields in header.items() if name != "__metadata__"}
    data, tensors, end = content[8 + size :], {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = end, end + 4 * prod(entry.shape)
        if entry.data_offsets != (start, end) or end > len(data):
            raise ValueError(f"the offsets of {name} do not match its shape and the data")
        values = data[start:end].view(np.float32).reshape(entry.shape)
        tensors[name] = torch.from_numpy(values if values.flags.aligned else values.copy())
    if end != len(data):
        raise ValueError("bytes follow the last tensor")
    return tensors


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Also where each tensor starts after it, in the library's order."""
    entries, starts, end = dict[str, Any](__metadata__={"format": "pt"}), {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda entry: (-entry[1].itemsize, entry[0])):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": TYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts


def _memory(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
