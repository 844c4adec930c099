"""Activations in float32, with the gating product of an MLP in the same pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.common import Scalar, launch
from tandem.kernels.gpu.matmul import linear
from tandem.kernels.interface import Activation

BLOCK = tl.constexpr(1024)


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Apply an activation function."""
    return _Activate.apply(x.contiguous(), None, kind)


def gated(gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
    """Compute `activation(gate) * up`, rounded once."""
    return _Activate.apply(gate.contiguous(), up.expand_as(gate).contiguous(), kind)


def gated_linear(gate: Tensor, up: Tensor, kind: Activation, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the end of a gated MLP: `linear(activation(gate) * up)`."""
    return linear(gated(gate, up, kind), weight, bias)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor | None, kind: Activation) -> Tensor:
        ctx.save_for_backward(x, factor)
        ctx.kind = kind
        ctx.grid = (triton.cdiv(x.numel(), BLOCK.value),)
        y = torch.empty_like(x)
        launch(_forward, ctx.grid, x, factor, y, x.numel(), KIND=kind)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, factor = ctx.saved_tensors
        dx = torch.empty_like(x)
        d_factor = None if factor is None else torch.empty_like(factor)
        launch(_backward, ctx.grid, dy.contiguous(), x, factor, dx, d_factor, x.numel(), KIND=ctx.kind)
        return dx, d_factor, None


@triton.jit
def _gate(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Every activation is `x * gate`. Returns the gate and its derivative."""
    if KIND == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        gate = 1.0 / (1.0 + tl.exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)))
        slope = gate * (1.0 - gate) * 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    else:
        gate = 1.0 / (1.0 + tl.exp(-x))
        slope = gate * (1.0 - gate)
    return gate, slope


@triton.jit
def _forward(x: tl.tensor, factor: tl.tensor, y: tl.tensor, size: Scalar, KIND: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size, 0.0).to(tl.float32)
    gate, _ = _gate(values, KIND)
    result = values * gate
    if factor is not None:
        result *= tl.load(factor + at, at < size, 0.0).to(tl.float32)
    tl.store(y + at, result, at < size)


@triton.jit
def _backward(
    dy: tl.tensor, x: tl.tensor, factor: tl.tensor, dx: tl.tensor, d_factor: tl.tensor, size: Scalar, KIND: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size, 0.0).to(tl.float32)
    incoming = tl.load(dy + at, at < size, 0.0).to(tl.float32)
    gate, slope = _gate(values, KIND)
    if factor is not None:
        tl.store(d_factor + at, incoming * values * gate, at < size)
        incoming *= tl.load(factor + at, at < size, 0.0).to(tl.float32)
    tl.store(dx + at, incoming * (gate + values * slope), at < size)
