"""Decodes NF4 in Triton: a tile inside a product, or a whole matrix for cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels import nf4
from tandem.kernels.gpu.common import Scalar, launch

LEVELS = tl.constexpr(nf4.LEVELS)
BLOCK = tl.constexpr(nf4.BLOCK)
CODES_PER_WORD = tl.constexpr(nf4.CODES_PER_WORD)
ROWS = tl.constexpr(64)


def decode(matrix: nf4.NF4, dtype: torch.dtype) -> Tensor:
    """What `NF4.decode` returns, in one pass over memory."""
    words = matrix.words
    out = words.new_empty(len(words), matrix.columns, dtype=dtype)
    grid = (triton.cdiv(len(words), ROWS.value) * (matrix.columns // nf4.BLOCK),)
    launch(_decode, grid, words, out, len(words), matrix.columns, words.stride(0))
    return out.T if matrix.transposed else out


@triton.jit
def decoded_tile(rows: tl.tensor, present: tl.tensor, columns: Scalar, start: Scalar, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT float32 values of each row, from `start`, within one block. `rows` points at each row's first word."""
    pairs = rows.to(tl.pointer_type(tl.uint8))[:, None] + start // 2 + tl.arange(0, COUNT // 2)[None, :]
    codes = tl.load(pairs, present[:, None], 0).to(tl.int32)
    scales = tl.load(rows + columns // CODES_PER_WORD + start // BLOCK, present, 0.0)
    return _level(tl.interleave(codes >> 4, codes & 15), 0, 8) * scales[:, None]


@triton.jit
def _level(code: tl.tensor, FIRST: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """Choose among the levels by each bit of the code in turn, which keeps the table out of memory."""
    if BIT == 1:
        level = tl.where((code & 1) != 0, LEVELS[FIRST + 1], LEVELS[FIRST])
    else:
        level = tl.where((code & BIT) != 0, _level(code, FIRST + BIT, BIT // 2), _level(code, FIRST, BIT // 2))
    return level


@triton.jit
def _decode(words: tl.tensor, out: tl.tensor, rows: Scalar, columns: Scalar, words_row: Scalar) -> None:
    blocks = columns // BLOCK
    row = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    start = tl.program_id(0) % blocks * BLOCK
    values = decoded_tile(words + row * words_row, row < rows, columns, start, BLOCK)
    tl.store(out + row[:, None] * columns + start + tl.arange(0, BLOCK)[None, :], values, (row < rows)[:, None])
