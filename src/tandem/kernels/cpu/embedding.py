"""The embedding. Its gradient touches only the rows that were looked up."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, share
from tandem.kernels.cpu.simd import LANES
from tandem.kernels.cpu.vectors import read, write
from tandem.kernels.interface import accumulates_in_place


def embed(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Look up the rows of an embedding. The row `padding` gets no gradient."""
    return _Embed.apply(ids, weight, -1 if padding is None else padding)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int) -> Tensor:
        ctx.ids = ids.flatten().long().contiguous()
        ctx.weight = weight
        ctx.padding = padding
        return torch.embedding(weight, ids)  # which refuses an id that has no row

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None, None]:
        weight = ctx.weight
        in_place = accumulates_in_place(ctx.weight)
        gradient = weight.grad if in_place else dy.new_zeros(weight.shape)
        _add_rows(dy.contiguous(), ctx.ids, gradient, len(ctx.ids), weight.shape[1], ctx.padding)
        return None, None if in_place else gradient, None


@Kernel
def _add_rows(
    thread: Thread, rows: Floats, ids: Integers, gradient: Floats, count: int, size: int, padding: int
) -> None:
    start, stop = share(size, LANES, thread)  # by columns, so that the repeats of an id add up in order
    for index in range(count):
        source = rows + index * size
        target = gradient + ids[index] * size
        for at in range(start, start if ids[index] == padding else stop, LANES):
            write(target + at, stop - at, read(target + at, stop - at) + read(source + at, stop - at))
