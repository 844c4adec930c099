"""The embedding. Its gradient touches only the rows that were looked up."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.interface import accumulates_in_place


def embed(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Look up the rows of an embedding. The row `padding` gets no gradient."""
    return _Embed.apply(ids, weight, padding)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids = ids
        ctx.weight = weight
        ctx.padding = padding
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None, None]:
        in_place = accumulates_in_place(ctx.weight)
        gradient = ctx.weight.grad if in_place else dy.new_zeros(ctx.weight.shape)
        if ctx.padding is not None:
            dy = dy.where(ctx.ids[..., None] != ctx.padding, 0.0)
        gradient.index_put_((ctx.ids,), dy, accumulate=True)  # CUDA sorts the repeats of a row, and adds them in order
        return None, None if in_place else gradient, None
