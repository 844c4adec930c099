"""The safetensors format, straight from and into the tensors' own memory. The library would copy them."""

from math import prod
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field, TypeAdapter
from torch import Tensor

MAX_HEADER_BYTES = 2**24
MAX_DIMENSIONS = 32

_Size = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class _Entry(BaseModel):
    dtype: Literal["F32"]
    shape: Annotated[list[_Size], Field(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Size, _Size]


_JSON_OBJECT = TypeAdapter(dict[str, Any])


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
