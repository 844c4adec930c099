"""The softmax with which a router scores experts. One thread does a row, in the steps of the vocabulary's softmax."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, Thread, share
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.simd import LANES, fma, lane_sum, splat
from tandem.kernels.cpu.softmax import to_scores, weights_at
from tandem.kernels.cpu.vectors import read, write
from tandem.kernels.interface import differentiable


def router_softmax(x: Tensor) -> Tensor:
    """Compute the softmax of each row of a matrix."""
    return _Softmax.apply(x) if differentiable(x) else _softmax(x)


def _softmax(x: Tensor) -> Tensor:
    y = empty(*x.shape).copy_(x)
    _forward(y, *y.shape)
    return y


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = _softmax(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        dx = empty(*y.shape)
        _backward(dy.contiguous(), y, dx, *y.shape)
        return dx


@Kernel
def _forward(thread: Thread, values: Floats, rows: int, size: int) -> None:
    """In place."""
    start, stop = share(rows, 1, thread)
    for index in range(start, stop):
        row = values + index * size
        peak, total = to_scores(row, size, 1.0, 0.0, 1.0)
        for at in range(0, size, LANES):
            write(row + at, size - at, weights_at(row, at, size, peak) / total)


@Kernel
def _backward(thread: Thread, dy: Floats, y: Floats, dx: Floats, rows: int, size: int) -> None:
    start, stop = share(rows, 1, thread)
    for first in range(start * size, stop * size, size):
        end = first + size
        sums = splat(0.0)
        for at in range(first, end, LANES):
            sums = fma(read(dy + at, end - at), read(y + at, end - at), sums)
        mean = lane_sum(sums)
        for at in range(first, end, LANES):
            write(dx + at, end - at, read(y + at, end - at) * (read(dy + at, end - at) - mean))
