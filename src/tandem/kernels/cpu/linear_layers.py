"""Linear layers and their gradients."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.compact import narrowest
from tandem.kernels.cpu.activation import activation_backward, activation_forward
from tandem.kernels.cpu.matmul import column_sums, matmul
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.normalization import smallest_form
from tandem.kernels.interface import Activation, accumulates_in_place, compute_type, differentiable


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias`."""
    return (_Linear.apply if differentiable(x, weight, bias) else _forward)(x, weight, bias)


def gated_linear(gate: Tensor, up: Tensor, kind: Activation, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the end of a gated MLP: `linear(activation(gate) * up)`."""
    if differentiable(gate, up, weight, bias):
        return _GatedLinear.apply(gate, up, kind, weight, bias)
    return _forward(activation_forward(gate, up, kind), weight, bias)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = empty(*x.shape[:-1], len(weight))
    dtype = compute_type(x)
    matmul(x.reshape(-1, x.shape[-1]), narrowest(weight, dtype).T, out=y.view(-1, len(weight)), dtype=dtype)
    return y if bias is None else y.add_(bias)


def _backward(ctx: Any, dy: Tensor, x: Tensor, needed: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    weight, dtype = ctx.weight, ctx.dtype
    dy = dy.reshape(-1, len(weight)).contiguous()
    rows = x.reshape(-1, x.shape[-1])
    dx = empty(*x.shape) if needed[0] else None  # autograd adds to it in place, which it would not do to a view
    if dx is not None:
        matmul(dy, narrowest(weight, dtype), out=dx.view(rows.shape), dtype=dtype)
    d_weight = None
    if needed[1] and accumulates_in_place(weight):
        matmul(dy.T, rows, out=weight.grad, add=True, dtype=dtype)
    elif needed[1]:
        d_weight = matmul(dy.T, rows, dtype=dtype)
    return dx, d_weight, column_sums(dy) if needed[2] else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kept, ctx.restore = smallest_form(x)
        ctx.save_for_backward(*kept)
        ctx.weight = weight  # not through save_for_backward, whose copy under checkpointing has no `grad`
        ctx.dtype = compute_type(x)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        needed = ctx.needs_input_grad
        return _backward(ctx, dy, ctx.restore(*kept) if needed[1] else kept[0], needed)


class _GatedLinear(torch.autograd.Function):
    """Keeps two of the four widest tensors of a layer for the backward pass, and recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: Activation, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kind = kind
        ctx.weight = weight
        ctx.dtype = compute_type(gate)
        return _forward(activation_forward(gate, up, kind), weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        x = activation_forward(gate, up, ctx.kind)
        dx, d_weight, d_bias = _backward(ctx, dy, x, (True, *ctx.needs_input_grad[3:]))
        assert dx is not None
        return *activation_backward(dx, gate, up, ctx.kind), None, d_weight, d_bias
