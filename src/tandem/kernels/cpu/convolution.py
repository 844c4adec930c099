"""The short convolution over tokens that recurrent layers begin with."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, share
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.simd import LANES, fma, splat
from tandem.kernels.cpu.vectors import read, write
from tandem.kernels.interface import differentiable


def causal_conv(inputs: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
    """Weigh each token's inputs, channel by channel, and add them from the earliest on."""
    if weight.shape != (taps.shape[1], inputs.shape[1]):
        raise ValueError(f"cannot convolve {tuple(inputs.shape)} with a weight of {tuple(weight.shape)}")
    run = _Convolution.apply if differentiable(inputs, weight) else _convolve
    return run(inputs.contiguous(), taps.contiguous(), weight.contiguous())


def _convolve(inputs: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
    y = empty(len(taps), inputs.shape[1])
    _forward(inputs, taps, weight, y, len(taps), *weight.shape)
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, taps, weight)
        return _convolve(inputs, taps, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, Tensor]:
        inputs, taps, weight = ctx.saved_tensors
        d_inputs, d_weight = (empty(*part.shape).zero_() for part in (inputs, weight))
        _backward(inputs, taps, weight, dy.contiguous(), d_inputs, d_weight, len(taps), *weight.shape)
        return d_inputs, None, d_weight


@Kernel
def _forward(
    thread: Thread, inputs: Floats, taps: Integers, weight: Floats, y: Floats, tokens: int, width: int, channels: int
) -> None:
    start, stop = share(tokens, 1, thread)
    for token in range(start, stop):
        for at in range(0, channels, LANES):
            count = channels - at
            total = splat(0.0)
            for tap in range(width):
                values = read(inputs + taps[token * width + tap] * channels + at, count)
                total = fma(values, read(weight + tap * channels + at, count), total)
            write(y + token * channels + at, count, total)


@Kernel
def _backward(
    thread: Thread, inputs: Floats, taps: Integers, weight: Floats, dy: Floats, d_inputs: Floats, d_weight: Floats,
    tokens: int, width: int, channels: int,
) -> None:  # fmt: skip
    start, stop = share(channels, LANES, thread)  # by channels, so that each sum runs over the tokens in order
    for token in range(tokens):
        for tap in range(width):
            row = taps[token * width + tap] * channels
            factors = tap * channels
            for at in range(start, stop, LANES):
                count = stop - at
                incoming = read(dy + token * channels + at, count)
                target = d_inputs + row + at
                write(target, count, fma(incoming, read(weight + factors + at, count), read(target, count)))
                target = d_weight + factors + at
                write(target, count, fma(incoming, read(inputs + row + at, count), read(target, count)))
