"""The rotary embedding in one pass. Its bits are those of PyTorch's two products and one sum."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, Thread, share
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.simd import LANES
from tandem.kernels.cpu.vectors import read, write
from tandem.kernels.interface import differentiable


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to [heads, rows, size] queries or keys."""
    if x.ndim != 3 or x.shape[2] % 2 or not cos.shape == sin.shape == x.shape[1:] or differentiable(cos, sin):
        raise ValueError(f"cannot rotate {tuple(x.shape)} by angles of {tuple(cos.shape)}")
    return (_Rotate.apply if differentiable(x) else _rotated)(x, cos.contiguous(), sin.contiguous()).transpose(0, 1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> Tensor:
    """From [heads, rows, size] to [rows, heads, size]."""
    x, (heads, rows, size) = x if x.stride(2) == 1 else x.contiguous(), x.shape
    y = empty(rows, heads, size)
    _rotate(x, x.stride(0), x.stride(1), cos, sin, y, heads, rows, size // 2, back)
    return y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(dy.transpose(0, 1), cos, sin, back=True).transpose(0, 1), None, None


@Kernel
def _rotate(
    thread: Thread, x: Floats, x_head: int, x_row: int, cos: Floats, sin: Floats, y: Floats,
    heads: int, rows: int, half: int, back: int,
) -> None:  # fmt: skip
    start, stop = share(rows, 1, thread)
    for row in range(start, stop):
        for at in range(0, half, LANES):
            count = half - at
            angle = row * 2 * half + at
            low_cos = read(cos + angle, count)
            high_cos = read(cos + angle + half, count)
            low_sin = read(sin + angle, count)
            high_sin = read(sin + angle + half, count)
            if back:
                low_sin, high_sin = 0.0 - high_sin, 0.0 - low_sin
            for head in range(heads):
                source = x + head * x_head + row * x_row + at
                target = y + (row * heads + head) * 2 * half + at
                low = read(source, count)
                high = read(source + half, count)
                write(target, count, low * low_cos - high * low_sin)
                write(target + half, count, high * high_cos + low * high_sin)
