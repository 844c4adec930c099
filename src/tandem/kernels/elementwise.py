"""The gradients of the exact elementwise functions. They are products and quotients, which are exact as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.interface import Elementwise

Compute = Callable[[Tensor, Elementwise], Tensor]


class WithGradient(torch.autograd.Function):
    """Gives a device's kernel for the elementwise functions a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: Elementwise, compute: Compute) -> Tensor:
        y = compute(x, kind)
        ctx.save_for_backward(x if kind in ("log", "softplus") else y)
        ctx.settings = kind, compute
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (kept,), (kind, compute) = ctx.saved_tensors, ctx.settings
        slopes = {
            "sigmoid": lambda: kept * (1 - kept),
            "tanh": lambda: 1 - kept * kept,
            "exp": lambda: kept,
            "log": lambda: 1 / kept,
            "softplus": lambda: compute(kept, "sigmoid"),
        }
        return dy * slopes[kind](), None, None
