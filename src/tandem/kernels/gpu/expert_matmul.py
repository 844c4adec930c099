"""The linear layers of a mixture of experts, as one grouped matrix product.

A program takes a tile of one expert's routes, and sums each output from its first term to its last. So the other
tokens and their choices cannot change it. The grid is large enough for any choices, so the host never reads them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.compact import operand, raw
from tandem.kernels.gpu.common import Scalar, dot, launch
from tandem.kernels.gpu.dequantize import decode, decoded_tile, format_of
from tandem.kernels.gpu.matmul import BAND, FLOAT32, LARGE, SMALL
from tandem.kernels.interface import accumulates_in_place, compute_type, differentiable
from tandem.kernels.quantized import Quantized
from tandem.kernels.routes import Routes

FEW_ROUTES = 128  # for the average expert


def expert_linear(x: Tensor, weight: Tensor, routes: Routes) -> Tensor:
    """Multiply each route's row of `x` by the matrix of its expert, in the compute type."""
    routes.check(x, weight)
    x = x.to(compute_type(x)).contiguous()
    return _ExpertLinear.apply(x, weight, routes) if differentiable(x, weight) else _forward(x, weight, routes)


def _tiling(x: Tensor, routes: Routes) -> dict[str, int]:
    if x.dtype == torch.float32:
        return FLOAT32
    return SMALL if routes.choices.numel() <= FEW_ROUTES * routes.experts else LARGE


def _forward(x: Tensor, weight: Tensor, routes: Routes) -> Tensor:
    stack = operand(weight, x.dtype)
    if isinstance(stack, Quantized) and stack.transposed:  # as in the backward pass; a tile is decoded along rows
        stack = decode(stack, x.dtype)
    experts, columns, terms = weight.shape
    tokens, k = routes.choices.shape
    y = x.new_empty(tokens, k, columns)
    tile = _tiling(x, routes)
    tiles = tokens * k // tile["ROWS"] + min(experts, tokens * k)  # each expert's last tile may be nearly empty
    launch(
        _multiply, (tiles * triton.cdiv(columns, tile["COLUMNS"]),),
        x, raw(stack), y, routes.order, routes.starts, tiles, columns, terms, *raw(stack).stride(),
        ROUTES_PER_ROW=k // x.shape[1], EXPERTS=experts, LANES=triton.next_power_of_2(experts),
        **format_of(stack), **tile,
    )  # fmt: skip
    return y


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, routes: Routes) -> Tensor | None:
    """None if it could be added to the gradient that the weight already has."""
    experts, outputs, inputs = weight.shape
    existing = weight.grad if accumulates_in_place(weight) else None
    gradient = x.new_zeros(weight.shape, dtype=weight.dtype) if existing is None else existing
    tile = _tiling(x, routes)
    launch(
        _sum_over_routes, (triton.cdiv(inputs, tile["COLUMNS"]), triton.cdiv(outputs, tile["ROWS"]), experts),
        dy, x, gradient, routes.order, routes.starts, outputs, inputs,
        ROUTES_PER_ROW=dy.shape[1] // x.shape[1], **tile,
    )  # fmt: skip
    return gradient if existing is None else None


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, routes: Routes) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # not through save_for_backward, whose copy under checkpointing has no `grad`
        ctx.shares_rows = x.shape[1] == 1
        ctx.routes = routes
        return _forward(x, weight, routes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        dy = dy.contiguous()
        dx = _forward(dy, weight.mT, ctx.routes) if ctx.needs_input_grad[0] else None
        if dx is not None and ctx.shares_rows:
            dx = dx.sum(1, keepdim=True)
        return dx, None if x is None else _weight_gradient(dy, x, weight, ctx.routes), None


@triton.jit
def _find_tile(
    starts: tl.tensor, tile: Scalar, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """A tile's expert, its first place in the order of routes, and where the expert's end. A spare tile gets zeros."""
    expert = tl.arange(0, LANES)
    start = tl.load(starts + expert, expert < EXPERTS, 0).to(tl.int32)
    stop = tl.load(starts + expert + 1, expert < EXPERTS, 0).to(tl.int32)
    tiles = (stop - start + (ROWS - 1)) // ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    owns = (within >= 0) & (within < tiles)
    first = start + within * ROWS
    return tl.sum(tl.where(owns, expert, 0)), tl.sum(tl.where(owns, first, 0)), tl.sum(tl.where(owns, stop, 0))


@triton.jit(do_not_specialize=["tiles"])
def _multiply(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, order: tl.tensor, starts: tl.tensor,
    tiles: Scalar, columns: Scalar, terms: Scalar, weight_expert: Scalar, weight_column: Scalar, weight_term: Scalar,
    ROUTES_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr, LANES: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    band_size = BAND * ((columns + COLUMNS - 1) // COLUMNS)
    band = tl.program_id(0) // band_size
    within = tl.program_id(0) % band_size
    height = tl.minimum(tiles - band * BAND, BAND)
    expert, first, stop = _find_tile(starts, band * BAND + within % height, EXPERTS, LANES, ROWS)
    if first >= stop:
        return
    place = (first + tl.arange(0, ROWS))[:, None]
    route = tl.load(order + place, place < stop, 0)
    own = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    column = own[None, :]
    term = tl.arange(0, TERMS)

    lefts = x + route // ROUTES_PER_ROW * terms + term[None, :]
    matrix = weight + expert.to(tl.int64) * weight_expert
    rights = matrix + column * weight_column + term[:, None] * weight_term
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, terms, TERMS):
        left = tl.load(lefts, (place < stop) & (term[None, :] < terms - done), 0.0)
        if FORMAT != "plain":
            values = decoded_tile(matrix + own * weight_column, own < columns, terms, done, TERMS, FORMAT, BLOCK)
            right = tl.trans(values.to(left.dtype))
        else:
            right = tl.load(rights, (column < columns) & (term[:, None] < terms - done), 0.0)
            if right.dtype != left.dtype:
                right = right.to(tl.float32).to(left.dtype)
            rights += TERMS * weight_term
        total = dot(left, right, total)
        lefts += TERMS
    tl.store(y + route * columns + column, total, (place < stop) & (column < columns))


@triton.jit
def _sum_over_routes(
    dy: tl.tensor, x: tl.tensor, gradient: tl.tensor, order: tl.tensor, starts: tl.tensor,
    outputs: Scalar, inputs: Scalar,
    ROUTES_PER_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """Add to one tile of one expert's gradient."""
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.program_id(2).to(tl.int64)
    start = tl.load(starts + expert).to(tl.int32)
    stop = tl.load(starts + expert + 1).to(tl.int32)
    if start >= stop:
        return

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, TERMS):
        place = first + tl.arange(0, TERMS)
        route = tl.load(order + place, place < stop, 0)
        left = tl.load(dy + route[None, :] * outputs + row, (place[None, :] < stop) & (row < outputs), 0.0)
        rights = x + route[:, None] // ROUTES_PER_ROW * inputs + column
        total = dot(left, tl.load(rights, (place[:, None] < stop) & (column < inputs), 0.0), total)
    targets = gradient + (expert * outputs + row) * inputs + column
    inside = (row < outputs) & (column < inputs)
    tl.store(targets, tl.load(targets, inside, 0.0).to(tl.float32) + total, inside)
