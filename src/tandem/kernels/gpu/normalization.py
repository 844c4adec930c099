"""RMS norm and layer norm. A program holds whole rows, in a tile whose shape depends on their width alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.common import Scalar, aligned, launch
from tandem.kernels.interface import compute_type, differentiable

TILE_SIZE = 2048
TILES_PER_SUM = 8  # in the backward pass, where each program adds up its rows' share of the weight's gradient


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """Apply RMS norm or, with `center`, layer norm."""
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"cannot normalize {tuple(x.shape)} with a weight of {tuple(weight.shape)}")
    run = _Norm.apply if differentiable(x, weight, bias) else _normalize
    return run(aligned(x), aligned(weight), None if bias is None else aligned(bias), eps, center)


def _tiling(size: int, center: bool) -> dict[str, int]:
    width = triton.next_power_of_2(size)
    rows = max(1, TILE_SIZE // width)
    warps = min(16, max(4, width // 512))
    return {"SIZE": size, "WIDTH": width, "ROWS": rows, "CENTER": center, "num_warps": warps}


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    y = x.new_empty(x.shape, dtype=compute_type(x))
    rows = x.numel() // len(weight)
    tile = _tiling(len(weight), center)
    launch(_forward, (triton.cdiv(rows, tile["ROWS"]),), x, weight, bias, y, rows, eps, **tile)
    return y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.center = center
        return _normalize(x, weight, bias, eps, center)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_bias = dy.reshape(-1, len(weight)).sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return *norm_gradients(dy, x, weight, ctx.eps, ctx.center), d_bias, None, None


def norm_gradients(dy: Tensor, x: Tensor, weight: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    """Compute the gradients of a norm's input and weight."""
    x = aligned(x)
    dx = torch.empty_like(x)
    rows = x.numel() // len(weight)
    tile = _tiling(len(weight), center)
    programs = triton.cdiv(rows, tile["ROWS"] * TILES_PER_SUM)
    sums = x.new_empty(programs, len(weight), dtype=torch.float32)
    launch(_backward, (programs,), aligned(dy), x, aligned(weight), dx, sums, rows, eps, TILES=TILES_PER_SUM, **tile)
    return dx, sums.sum(0)


@triton.jit
def _normed(x: tl.tensor, inside: tl.tensor, eps: Scalar, SIZE: tl.constexpr, CENTER: tl.constexpr) -> tl.tuple:
    """A tile's rows before the weight, and the factor that each was given."""
    values = tl.load(x, inside, 0.0).to(tl.float32)
    if CENTER:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    factor = 1.0 / tl.sqrt(tl.sum(values * values, 1)[:, None] / SIZE + eps)
    return tl.where(inside, values * factor, 0.0), factor


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: Scalar, eps: Scalar,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at = row * SIZE + column
    inside = (row < rows) & (column < SIZE)
    normed, _ = _normed(x + at, inside, eps, SIZE, CENTER)
    result = normed * tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + column, column < SIZE, 0.0).to(tl.float32)
    tl.store(y + at, result, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    dy: tl.tensor, x: tl.tensor, weight: tl.tensor, dx: tl.tensor, sums: tl.tensor, rows: Scalar, eps: Scalar,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, CENTER: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    weights = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    d_weights = tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(TILES):
        row = ((program * TILES + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        at = row * SIZE + column
        inside = (row < rows) & (column < SIZE)
        normed, factor = _normed(x + at, inside, eps, SIZE, CENTER)
        incoming = tl.load(dy + at, inside, 0.0).to(tl.float32)
        d_weights += incoming * normed
        d_normed = incoming * weights
        result = d_normed - normed * (tl.sum(d_normed * normed, 1)[:, None] / SIZE)
        if CENTER:
            result -= tl.sum(d_normed, 1)[:, None] / SIZE
        tl.store(dx + at, result * factor, inside)
    tl.store(sums + program * SIZE + column, tl.sum(d_weights, 0)[None, :], column < SIZE)
