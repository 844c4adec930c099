"""What the upload route makes of a body."""

import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.servers.serve.messages import Rejection
from tandem.servers.serve.worker import read_upload

TENSORS = {
    "matrix": torch.arange(6.0).view(2, 3),
    "scalar": torch.tensor(7.0),
    "empty": torch.zeros(0, 2),
}
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def file_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_it_reads_scalars_and_empty_tensors_too():
    content = safetensors.torch.save(TENSORS, {"format": "pt"})
    torch.testing.assert_close(read_upload(content), TENSORS, rtol=0, atol=0)


@pytest.mark.parametrize("padding", range(4))
def test_a_header_need_not_be_padded(padding):
    (tensor,) = read_upload(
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
        file_of({"a": ENTRY | {"dtype": "F4", "shape": [16]}}),
        file_of({"a": ENTRY | {"shape": [0, 2**63 + 1], "data_offsets": [0, 0]}}, b""),
        *(file_of({"a": ENTRY | {"shape": shape}}) for shape in ([3], [-1, -2], [2.0], [2**62] * 4)),
        file_of({"a": ENTRY | {"shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}}, b""),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_malformed_file_is_refused(content):
    with pytest.raises(Rejection):
        read_upload(content)


@given(st.integers(0, 250), st.binary(max_size=3))
def test_damage_raises_nothing_else(position, junk):
    content = safetensors.torch.save(TENSORS)
    with suppress(Rejection):
        read_upload(content[:position] + junk + content[position + 1 :])
