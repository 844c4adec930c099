"""Activations, optionally multiplied by a second tensor. Each is `x * gate(x)`."""

from typing import Any, get_args

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, Thread, inlined, share
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.simd import LANES, Vec, fma, splat
from tandem.kernels.cpu.vectors import exp, normal_cdf, normal_pdf, read, write
from tandem.kernels.interface import Activation, differentiable

CODES = {kind: code for code, kind in enumerate(get_args(Activation))}
SILU = CODES["silu"]
GELU = CODES["gelu"]
GELU_LINEAR = 1.5957691216057308  # 2 * sqrt(2 / pi), since (1 + tanh(y)) / 2 = sigmoid(2 * y)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Apply an activation function."""
    return (_Activate.apply if differentiable(x) else activation_forward)(x, None, kind)


def gated(gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
    """Compute `activation(gate) * up`."""
    return (_Activate.apply if differentiable(gate, up) else activation_forward)(gate, up, kind)


def activation_forward(x: Tensor, factor: Tensor | None, kind: Activation) -> Tensor:
    """Compute `activation(x) * factor`, or just the activation, without recording a gradient."""
    x = x.contiguous()
    y = empty(*x.shape)
    _forward(
        x, x if factor is None else factor.expand_as(x).contiguous(), factor is not None, y, x.numel(), CODES[kind]
    )
    return y


def activation_backward(dy: Tensor, x: Tensor, factor: Tensor | None, kind: Activation) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and of `factor`."""
    x = x.contiguous()
    dx = empty(*x.shape)
    d_factor = empty(*x.shape)
    other = x if factor is None else factor.expand_as(x).contiguous()
    _backward(dy.contiguous(), x, other, factor is not None, dx, d_factor, x.numel(), CODES[kind])
    return dx, d_factor


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor | None, kind: Activation) -> Tensor:
        ctx.save_for_backward(x, factor)
        ctx.kind = kind
        return activation_forward(x, factor, kind)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, factor = ctx.saved_tensors
        dx, d_factor = activation_backward(dy, x, factor, ctx.kind)
        return dx, None if factor is None else d_factor, None


@inlined
def _gate_and_slope(x: Vec, kind: int) -> tuple[Vec, Vec]:
    if kind == GELU:
        return normal_cdf(x), normal_pdf(x)
    inner = x
    inner_slope = splat(1.0)
    if kind != SILU:
        inner = x * fma(x * x, GELU_CUBIC, GELU_LINEAR)
        inner_slope = fma(x * x, 3 * GELU_CUBIC, GELU_LINEAR)
    gate = 1.0 / (exp(0.0 - inner) + 1.0)
    return gate, gate * (1.0 - gate) * inner_slope


@Kernel
def _forward(thread: Thread, x: Floats, factor: Floats, gated: int, y: Floats, size: int, kind: int) -> None:
    start, stop = share(size, LANES, thread)
    for at in range(start, stop, LANES):
        values = read(x + at, stop - at)
        values *= _gate_and_slope(values, kind)[0]
        write(y + at, stop - at, values * read(factor + at, stop - at) if gated else values)


@Kernel
def _backward(
    thread: Thread,
    dy: Floats, x: Floats, factor: Floats, gated: int, dx: Floats, d_factor: Floats, size: int, kind: int,
) -> None:  # fmt: skip
    start, stop = share(size, LANES, thread)
    for at in range(start, stop, LANES):
        values = read(x + at, stop - at)
        incoming = read(dy + at, stop - at)
        gate, slope = _gate_and_slope(values, kind)
        if gated:
            write(d_factor + at, stop - at, incoming * (values * gate))
            incoming *= read(factor + at, stop - at)
        write(dx + at, stop - at, incoming * fma(values, slope, gate))
