"""Against the safetensors library."""

import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.trainer.tensor_format import decode_float32

TENSORS = {
    "matrix": torch.arange(6.0).view(2, 3),
    "scalar": torch.tensor(7.0),
    "empty": torch.zeros(0, 2),
}
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def decode(content):
    return decode_float32(np.frombuffer(bytearray(content), np.uint8))


def file_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_it_writes_and_reads_the_librarys_bytes():
    content = safetensors.torch.save(TENSORS, {"format": "pt"})
    torch.testing.assert_close(decode(content), TENSORS, rtol=0, atol=0)


@pytest.mark.parametrize("padding", range(4))
def test_a_header_need_not_be_padded(padding):
    (tensor,) = decode(
        file_of(json.dumps({"a": ENTRY}).encode() + b" " * padding, np.float32([1, 2]).tobytes())
    ).values()
    assert tensor.tolist() == [1, 2] and tensor.data_ptr() % 4 == 0


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff" * 16,
        file_of([]),
        file_of(b"\xff"),
        file_of(b"[" * 100_000),
        file_of({"a": 1}),
        file_of({"a": ENTRY}, bytes(4)),
        file_of({"a": ENTRY}, bytes(12)),
        file_of({"a": ENTRY, "b": ENTRY}),
        file_of({"a": ENTRY | {"data_offsets": [4, 12]}}, bytes(12)),
        file_of({"a": ENTRY | {"dtype": "I32"}}),
        *(file_of({"a": ENTRY | {"shape": shape}}) for shape in ([3], [-1, -2], [2.0], [2**62] * 4, [2] + [1] * 99)),
        file_of({"a": ENTRY | {"shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}}, b""),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_malformed_file_is_refused(content):
    with pytest.raises(ValueError):
        decode(content)


@given(st.integers(0, 250), st.binary(max_size=3))
def test_damage_raises_nothing_else(position, junk):
    content = safetensors.torch.save(TENSORS)
    with suppress(ValueError):
        decode(content[:position] + junk + content[position + 1 :])
