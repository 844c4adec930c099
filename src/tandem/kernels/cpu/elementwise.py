"""Elementwise functions that give an element the same bits wherever it lies in its tensor."""

import math
from typing import get_args

from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, Thread, share
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.simd import LANES
from tandem.kernels.cpu.vectors import exp, read, tanh, write
from tandem.kernels.elementwise import WithGradient
from tandem.kernels.interface import Elementwise, differentiable

SIGMOID, TANH, EXP, LOG, SOFTPLUS = range(5)  # in the order of `Elementwise`


def elementwise(x: Tensor, kind: Elementwise) -> Tensor:
    """Apply a function to each element."""
    return WithGradient.apply(x, kind, _computed) if differentiable(x) else _computed(x, kind)


def _computed(x: Tensor, kind: Elementwise) -> Tensor:
    y = empty(*x.shape)
    _apply(x.contiguous(), y, x.numel(), get_args(Elementwise).index(kind))
    return y


@Kernel
def _apply(thread: Thread, x: Floats, y: Floats, size: int, kind: int) -> None:
    start, stop = share(size, LANES, thread)
    if kind >= LOG:  # models use these on a few numbers for each token
        for at in range(start, stop):
            value = 1.0 * x[at]  # in float64
            y[at] = math.log(value) if kind == LOG else max(value, 0.0) + math.log1p(math.exp(-abs(value)))
        return
    for at in range(start, stop, LANES):
        values = read(x + at, stop - at)
        if kind == SIGMOID:
            write(y + at, stop - at, 1.0 / (exp(0.0 - values) + 1.0))
        else:
            write(y + at, stop - at, tanh(values) if kind == TANH else exp(values))
