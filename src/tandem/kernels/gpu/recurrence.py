"""Recurrent layers. The forward pass goes token by token, so that decoding and training share one arithmetic.

A backward pass need only repeat, so it differentiates the stock operations, whose chunks are matrix products.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels import stock
from tandem.kernels.gpu.common import aligned, launch
from tandem.kernels.interface import STATE_TILE, Recurrence
from tandem.kernels.segments import Segments

CHANNELS = tl.constexpr(512)  # of the convolution, in one program


def causal_conv(inputs: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
    """Weigh each token's inputs, channel by channel, and add them from the earliest on."""

    def exact(inputs: Tensor, weight: Tensor) -> Tensor:
        width, size = weight.shape
        y = inputs.new_empty(len(taps), size)
        grid = len(taps), triton.cdiv(size, CHANNELS.value)
        launch(_convolve, grid, inputs.contiguous(), taps.contiguous(), weight.contiguous(), y, WIDTH=width, SIZE=size)
        return y

    return _WithStockGradient.apply(exact, lambda x, factors: stock.causal_conv(x, taps, factors), inputs, weight)


def linear_attention(inputs: Recurrence, segments: Segments, states: Tensor, delta: bool) -> Tensor:
    """Run the gated delta rule, or without `delta` Mamba-2's recurrence."""
    _, heads, key_size, value_size = states.shape
    columns = STATE_TILE if value_size % (2 * STATE_TILE) or key_size > 128 else 2 * STATE_TILE
    settings = {"HEADS": heads, "GROUP": heads // inputs.key.shape[1], "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
    settings |= {"KEY_WIDTH": triton.next_power_of_2(key_size), "COLUMNS": columns, "DELTA": delta}

    def exact(*parts: Tensor) -> Tensor:
        operands = [aligned(part) for part in parts]
        output = torch.empty_like(operands[2])
        for table, _ in segments.levels:
            launch(_recur, (len(table), heads, value_size // columns), *operands, table, states, output, **settings)
        return output

    def chunked(*parts: Tensor) -> Tensor:
        return stock.linear_attention(Recurrence(*parts), segments, states, delta)

    return _WithStockGradient.apply(exact, chunked, *inputs)


class _WithStockGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exact: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.plain = plain
        return exact(*inputs)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [part.detach().float().requires_grad_() for part in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.plain(*inputs)
        return None, None, *torch.autograd.grad(output, inputs, d_output.float())


@triton.jit
def _convolve(
    inputs: tl.tensor, taps: tl.tensor, weight: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((CHANNELS,), tl.float32)
    for tap in tl.static_range(WIDTH):
        values = tl.load(inputs + tl.load(taps + token * WIDTH + tap) * SIZE + channel, channel < SIZE, 0.0)
        total += values.to(tl.float32) * tl.load(weight + tap * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
    tl.store(y + token * SIZE + channel, total, channel < SIZE)


@triton.jit
def _recur(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, log_decay: tl.tensor, beta: tl.tensor,
    table: tl.tensor, states: tl.tensor, output: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr, COLUMNS: tl.constexpr, DELTA: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some columns of one head's state through one segment. One binary serves every pass."""
    segment = table + 4 * tl.program_id(0)
    head = tl.program_id(1)
    k = tl.arange(0, KEY_WIDTH)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = states + (head * KEY_SIZE + k) * VALUE_SIZE + column
    state = tl.load(tile + tl.load(segment + 2) * (HEADS * KEY_SIZE * VALUE_SIZE), k < KEY_SIZE, 0.0)
    for row in range(tl.load(segment), tl.load(segment + 1)):
        at = row * HEADS + head
        keys = tl.load(key + at // GROUP * KEY_SIZE + k, k < KEY_SIZE, 0.0).to(tl.float32)
        queries = tl.load(query + at // GROUP * KEY_SIZE + k, k < KEY_SIZE, 0.0).to(tl.float32)
        change = tl.load(value + at * VALUE_SIZE + column).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + at).to(tl.float32))
        if DELTA:
            change -= tl.sum(state * keys, 0, keep_dims=True)
        state += keys * (change * tl.load(beta + at).to(tl.float32))
        tl.store(output + at * VALUE_SIZE + column, tl.sum(state * queries, 0, keep_dims=True))
    tl.store(tile + tl.load(segment + 3) * (HEADS * KEY_SIZE * VALUE_SIZE), state, k < KEY_SIZE)
