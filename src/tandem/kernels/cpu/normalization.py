"""RMS norm and layer norm. One thread sums a row, lane by lane, in a fixed order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, Thread, inlined, share
from tandem.kernels.cpu.matmul import column_sums
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.simd import LANES, Pointer, fma, lane_sum, splat
from tandem.kernels.cpu.vectors import read, write
from tandem.kernels.interface import differentiable

ROW_BLOCK = 32  # rows whose weight gradients are summed together; fixed, so that threads do not change the sum


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """Apply RMS norm or, with `center`, layer norm."""
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"cannot normalize {tuple(x.shape)} with a weight of {tuple(weight.shape)}")
    inputs = x.contiguous(), weight.contiguous(), bias, eps, center
    if not differentiable(x, weight, bias):
        return _normalize(*inputs)
    y = _Norm.apply(*inputs)
    # Copies, because FSDP may free the weights before a later layer's backward pass wants them.
    copies = (part if part is None else part.detach().clone() for part in inputs[1:3])
    y._recompute = y._version, [inputs[0], *copies], functools.partial(_normalize, eps=eps, center=center)
    return y


def smallest_form(x: Tensor) -> tuple[list[Any], Callable[..., Tensor]]:
    """Return tensors to keep for the backward pass, the first in the shape of `x`, and what recomputes `x` from them.

    A norm keeps its input anyway, so its output need not stay too.
    """
    version, ingredients, make = getattr(x, "_recompute", (None, [], None))
    return (ingredients, make) if make and version == x._version else ([x], lambda kept: kept)


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    y = empty(*x.shape)
    _forward(x, weight, y, x.numel() // len(weight), len(weight), eps, center)
    return y if bias is None else y.add_(bias)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = eps, center
        return _normalize(x, weight, bias, eps, center)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy = dy.reshape(-1, len(weight)).contiguous()
        dx = empty(*x.shape)
        block_sums = x.new_zeros(math.ceil(len(dy) / ROW_BLOCK), len(weight))
        _backward(dy, x, weight, dx, block_sums, *dy.shape, *ctx.settings)
        return dx, column_sums(block_sums), column_sums(dy) if ctx.needs_input_grad[2] else None, None, None


@inlined
def _mean_and_scale(x: Pointer, size: int, eps: float, center: int) -> tuple[float, float]:
    total = splat(0.0)
    squares = splat(0.0)
    for at in range(0, size if center else 0, LANES):
        total += read(x + at, size - at)
    mean = lane_sum(total) / size
    for at in range(0, size, LANES):
        centered = read(x + at, size - at, mean) - mean
        squares = fma(centered, centered, squares)
    return mean, 1.0 / math.sqrt(lane_sum(squares) / size + eps)


@Kernel
def _forward(
    thread: Thread, x: Floats, weight: Floats, y: Floats, rows: int, size: int, eps: float, center: int
) -> None:
    start, stop = share(rows, 1, thread)
    for row in range(start * size, stop * size, size):
        mean, scale = _mean_and_scale(x + row, size, eps, center)
        for at in range(0, size, LANES):
            normed = (read(x + row + at, size - at) - mean) * scale
            write(y + row + at, size - at, normed * read(weight + at, size - at))


@Kernel
def _backward(
    thread: Thread, dy: Floats, x: Floats, weight: Floats, dx: Floats, block_sums: Floats,
    rows: int, size: int, eps: float, center: int,
) -> None:  # fmt: skip
    start, stop = share(rows, ROW_BLOCK, thread)
    for index in range(start, stop):
        row = index * size
        d_weight = block_sums + index // ROW_BLOCK * size
        mean, scale = _mean_and_scale(x + row, size, eps, center)
        total = splat(0.0)
        along = splat(0.0)
        for at in range(0, size, LANES):
            normed = (read(x + row + at, size - at) - mean) * scale
            incoming = read(dy + row + at, size - at)
            write(d_weight + at, size - at, fma(incoming, normed, read(d_weight + at, size - at)))
            d_normed = incoming * read(weight + at, size - at)
            total = total + d_normed
            along = fma(d_normed, normed, along)
        shift = lane_sum(total) / size if center else 0.0
        projection = lane_sum(along) / size
        for at in range(0, size, LANES):
            normed = (read(x + row + at, size - at) - mean) * scale
            d_normed = read(dy + row + at, size - at) * read(weight + at, size - at)
            write(dx + row + at, size - at, (d_normed - shift - normed * projection) * scale)
