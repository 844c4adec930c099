"""Decodes quantized weights in Triton: a tile inside a product, or a whole matrix for cuBLAS."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels import nf4
from tandem.kernels.compact import Stored
from tandem.kernels.gpu.common import Scalar, launch
from tandem.kernels.quantized import Quantized

LEVELS = tl.constexpr(nf4.LEVELS)
ROWS = tl.constexpr(64)
COLUMNS = tl.constexpr(64)


def format_of(matrix: Stored) -> dict[str, Any]:
    """Return the settings that tell a kernel how a matrix is stored."""
    if isinstance(matrix, Quantized):
        return {"FORMAT": type(matrix).__name__, "BLOCK": matrix.block}
    return {"FORMAT": "plain", "BLOCK": 0}


def decode(matrix: Quantized, dtype: torch.dtype) -> Tensor:
    """What `Quantized.decode` returns, in one pass over memory."""
    words = matrix.words.flatten(0, -2)
    out = words.new_empty(*matrix.words.shape[:-1], matrix.columns, dtype=dtype)
    grid = (triton.cdiv(len(words), ROWS.value) * triton.cdiv(matrix.columns, COLUMNS.value),)
    launch(_decode, grid, words, out, len(words), matrix.columns, words.stride(0), **format_of(matrix))
    return out.mT if matrix.transposed else out


@triton.jit
def decoded_tile(
    rows: tl.tensor, present: tl.tensor, columns: Scalar, start: Scalar,
    COUNT: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """COUNT float32 values of each row, from `start`, and zeros past its end. `rows` points at their first words."""
    first_bytes = rows.to(tl.pointer_type(tl.uint8))[:, None]
    column = start + tl.arange(0, COUNT)[None, :]
    inside = present[:, None] & (column < columns)
    if FORMAT == "FP8":
        codes = tl.load(first_bytes + column, inside, 0).to(tl.int32)
        halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        levels = halves.to(tl.float32) * 256.0  # the two types' exponents differ by 8
        first_scale = columns // 4
    else:
        pair = start // 2 + tl.arange(0, COUNT // 2)[None, :]
        pairs = tl.load(first_bytes + pair, present[:, None] & (pair < columns // 2), 0).to(tl.int32)
        if FORMAT == "NF4":
            levels = _level(tl.interleave(pairs >> 4, pairs & 15), 0, 8)
        else:
            codes = tl.interleave(pairs & 15, pairs >> 4)
            halves = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
            levels = halves.to(tl.float32) * 16384.0
        first_scale = columns // 8
    if FORMAT == "MXFP4":
        exponents = tl.load(first_bytes + first_scale * 4 + column // BLOCK, inside, 0).to(tl.int32)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
    elif BLOCK >= COUNT:
        scales = tl.load(rows + first_scale + start // BLOCK, present, 0.0)[:, None]
    else:
        scales = tl.load(rows[:, None] + first_scale + column // BLOCK, inside, 0.0)
    return levels * scales


@triton.jit
def _level(code: tl.tensor, FIRST: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """Choose among NF4's levels by each bit of the code in turn, which keeps the table out of memory."""
    if BIT == 1:
        level = tl.where((code & 1) != 0, LEVELS[FIRST + 1], LEVELS[FIRST])
    else:
        level = tl.where((code & BIT) != 0, _level(code, FIRST + BIT, BIT // 2), _level(code, FIRST, BIT // 2))
    return level


@triton.jit
def _decode(
    words: tl.tensor, out: tl.tensor, rows: Scalar, columns: Scalar, words_row: Scalar,
    FORMAT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across = (columns + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    start = tl.program_id(0) % across * COLUMNS
    values = decoded_tile(words + row * words_row, row < rows, columns, start, COLUMNS, FORMAT, BLOCK)
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row[:, None] * columns + column, values, (row < rows)[:, None] & (column < columns))
