"""The two reductions of a mixture of experts: a router's softmax, and the sum over a token's experts."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.common import Scalar, aligned, launch

TILE_SIZE = 1024


def router_softmax(x: Tensor) -> Tensor:
    """Compute the softmax of each row of a matrix, in float32."""
    return _Softmax.apply(aligned(x))


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Weigh each token's rows, and add them in float32 from first to last."""
    if weights.shape != rows.shape[:-1]:
        raise ValueError(f"cannot weigh {tuple(rows.shape)} by {tuple(weights.shape)}")
    return _WeightedSum.apply(rows.contiguous(), weights.contiguous())


def _tiling(size: int) -> dict[str, int]:
    """It depends on the width alone, and so does the order of a row's sum."""
    width = triton.next_power_of_2(size)
    return {"SIZE": size, "WIDTH": width, "ROWS": max(1, TILE_SIZE // width)}


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x, dtype=torch.float32)
        tile = _tiling(x.shape[1])
        launch(_softmax, (triton.cdiv(len(x), tile["ROWS"]),), x, y, len(x), **tile)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return y * (dy - (dy * y).sum(1, keepdim=True))


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor) -> Tensor:
        tokens, k, size = rows.shape
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        total = rows.new_empty(tokens, size)
        launch(_add_up, (triton.cdiv(total.numel(), TILE_SIZE),), rows, weights, total, tokens, k, size, TILE_SIZE)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weights = ctx.saved_tensors
        d_rows = dy.new_empty(*weights.shape, dy.shape[1])
        d_weights = None if rows is None else torch.empty_like(weights)
        tile = _tiling(dy.shape[1])
        grid = (triton.cdiv(len(dy), tile["ROWS"]),)
        launch(_add_up_backward, grid, aligned(dy), rows, weights, d_rows, d_weights, *weights.shape, **tile)
        return d_rows, d_weights


@triton.jit(do_not_specialize=["rows"])
def _softmax(
    x: tl.tensor, y: tl.tensor, rows: Scalar, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < SIZE)
    scores = tl.where(column < SIZE, tl.load(x + row * SIZE + column, inside, 0.0).to(tl.float32), float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(y + row * SIZE + column, weights / tl.sum(weights, 1)[:, None], inside)


@triton.jit(do_not_specialize=["tokens"])
def _add_up(
    rows: tl.tensor, weights: tl.tensor, total: tl.tensor, tokens: Scalar,
    K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token = at // SIZE
    sums = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(K):
        route = token * K + choice
        weight = tl.load(weights + route, token < tokens, 0.0).to(tl.float32)
        sums += tl.load(rows + route * SIZE + at % SIZE, token < tokens, 0.0).to(tl.float32) * weight
    tl.store(total + at, sums, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _add_up_backward(
    dy: tl.tensor, rows: tl.tensor, weights: tl.tensor, d_rows: tl.tensor, d_weights: tl.tensor, tokens: Scalar,
    K: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (token < tokens) & (column < SIZE)
    incoming = tl.load(dy + token * SIZE + column, inside, 0.0).to(tl.float32)
    for choice in range(K):
        route = token * K + choice
        weight = tl.load(weights + route, token < tokens, 0.0).to(tl.float32)
        tl.store(d_rows + route * SIZE + column, incoming * weight, inside)
        if rows is not None:
            values = tl.load(rows + route * SIZE + column, inside, 0.0).to(tl.float32)
            tl.store(d_weights + route, tl.sum(incoming * values, 1)[:, None], token < tokens)
