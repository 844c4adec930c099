"""Matrix products. One program sums an output from its first term to its last, so other rows cannot change it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.common import Scalar, differentiable, dot, launch
from tandem.kernels.interface import compute_type

# A decode step needs small tiles to occupy the device. Both 16-bit tilings take the same steps along the sum.
FEW_ROWS = 256
SMALL = {"ROWS": 64, "COLUMNS": 64, "TERMS": 64, "num_warps": 4, "num_stages": 4}
LARGE = {"ROWS": 128, "COLUMNS": 128, "TERMS": 64, "num_warps": 8, "num_stages": 3}
FLOAT32 = {"ROWS": 64, "COLUMNS": 64, "TERMS": 16, "num_warps": 4, "num_stages": 2}
BAND = tl.constexpr(8)  # rows of tiles that run together, and so share their columns in the L2 cache


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` in the compute type."""
    rows = x.to(compute_type(x)).reshape(-1, x.shape[-1])
    run = _Linear.apply if differentiable(rows, weight, bias) else _forward
    return run(rows, weight, bias).view(*x.shape[:-1], len(weight))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(x, weight.to(x.dtype).T, x.dtype, None if bias is None else bias.contiguous())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)  # not its rounded copy, which would keep a sharded model whole in memory
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight) = ctx.saved_tensors
        needed = ctx.needs_input_grad
        dy = dy.contiguous()
        return (
            matmul(dy, weight.to(x.dtype), x.dtype) if needed[0] else None,
            matmul(dy.T, x, weight.dtype) if needed[1] else None,
            dy.sum(0, dtype=torch.float32) if needed[2] else None,
        )


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """Compute `a @ b + bias`, summed in float32 and rounded once to `dtype`."""
    (rows, terms) = a.shape
    columns = b.shape[1]
    if terms != len(b) or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {tuple(a.shape)} by {b.dtype} {tuple(b.shape)}")
    tile = FLOAT32 if a.dtype == torch.float32 else SMALL if rows <= FEW_ROWS else LARGE
    out = a.new_empty(rows, columns, dtype=dtype)
    grid = (triton.cdiv(rows, tile["ROWS"]) * triton.cdiv(columns, tile["COLUMNS"]),)
    launch(_matmul, grid, a, b, bias, out, rows, columns, terms, *a.stride(), *b.stride(), **tile)
    return out


@triton.jit
def _matmul(
    a: tl.tensor, b: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: Scalar, columns: Scalar, terms: Scalar,
    a_row: Scalar, a_term: Scalar, b_term: Scalar, b_column: Scalar,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    band_size = BAND * ((columns + COLUMNS - 1) // COLUMNS)
    band = tl.program_id(0) // band_size
    place = tl.program_id(0) % band_size
    height = tl.minimum((rows + ROWS - 1) // ROWS - band * BAND, BAND)
    row = ((band * BAND + place % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (place // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    term = tl.arange(0, TERMS)

    lefts = a + row * a_row + term[None, :] * a_term
    rights = b + column * b_column + term[:, None] * b_term
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, terms, TERMS):
        left = tl.load(lefts, (row < rows) & (term[None, :] < terms - done), 0.0)
        right = tl.load(rights, (column < columns) & (term[:, None] < terms - done), 0.0)
        total = dot(left, right, total)
        lefts += TERMS * a_term
        rights += TERMS * b_term
    if bias is not None:
        total += tl.load(bias + column, column < columns, 0.0).to(tl.float32)
    tl.store(out + row * columns + column, total, (row < rows) & (column < columns))
