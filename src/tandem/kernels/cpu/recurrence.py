"""The gated delta rule and Mamba-2, token by token, so that decoding and training share one arithmetic.

The columns of a state do not depend on each other. So it is kept as strips of [key size, LANES], each of which stays
in the first-level cache for a block of tokens.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, ceil_div, compiled, inlined, next_task
from tandem.kernels.cpu.memory import empty, workspace
from tandem.kernels.cpu.simd import LANES, Pointer, Vec, fma, lane_sum, lane_sums, load, spare_tile, splat, store
from tandem.kernels.cpu.vectors import copy, exp
from tandem.kernels.interface import Recurrence, differentiable
from tandem.kernels.segments import Segments

BLOCK = 16  # tokens; the backward pass keeps the state before each block, and recomputes those within it

Token = tuple[Pointer, Pointer, Pointer, Pointer, Pointer]  # its part of a `Recurrence`, for one strip of one head
Sizes = tuple[int, int, int, int]  # key heads, key size, heads, value size


def linear_attention(inputs: Recurrence, segments: Segments, states: Tensor, delta: bool) -> Tensor:
    """Run the gated delta rule, or without `delta` Mamba-2's recurrence."""
    key_heads, key_size, heads, value_size = _sizes(inputs)
    fits = states.shape[1:] == (heads, key_size, value_size) and len(states) >= segments.slots
    if not fits or key_size % LANES or value_size % LANES or heads % key_heads or len(inputs.key) != segments.tokens:
        raise ValueError(f"keys {tuple(inputs.key.shape)} and values {tuple(inputs.value.shape)} do not fit the states")
    run = _LinearAttention.apply if differentiable(*inputs) else _run
    return run(segments, states, delta, *(part.contiguous() for part in inputs))


def _sizes(inputs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return *inputs[1].shape[1:], *inputs[2].shape[1:]


def _run(segments: Segments, states: Tensor, delta: bool, *inputs: Tensor) -> Tensor:
    output = empty(*inputs[2].shape)
    space = workspace(states.stride(1))
    for table, _ in segments.levels:
        _forward(*inputs, *_sizes(inputs), delta, table, len(table), states, space, output)
    return output


class _LinearAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Segments, states: Tensor, delta: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.settings = segments, states, delta
        return _run(segments, states, delta, *inputs)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (segments, states, delta) = ctx.saved_tensors, ctx.settings
        key_heads, key_size, heads, _ = sizes = _sizes(inputs)
        by_head = empty(2, len(d_output), heads, key_size).zero_()
        others = [empty(*part.shape).zero_() for part in inputs[2:]]
        d_states = empty(*states.shape).zero_()
        for table, lengths in reversed(segments.levels):
            room = (BLOCK + 1) * (key_size + 1) * LANES + ceil_div(lengths[0], BLOCK) * states.stride(1)
            carried = torch.index_select(d_states, 0, table[:, 3], out=empty(len(table), *states.shape[1:]))
            _backward(
                *inputs, *sizes, delta, table, len(table), states, workspace(room), room,
                d_output.contiguous(), carried, *by_head, *others,
            )  # fmt: skip
            d_states.index_add_(0, table[:, 2], carried)  # a parent's gradient adds up its children's, in order
        d_query, d_key = functools.reduce(torch.add, by_head.unflatten(2, (key_heads, -1)).unbind(3))
        return None, None, None, d_query, d_key, *others


@inlined
def _token(inputs: Token, sizes: Sizes, row: int, head: int, column: int) -> Token:
    query, key, value, log_decay, beta = inputs
    key_heads, key_size, heads, value_size = sizes
    at = row * heads + head
    shared = at // (heads // key_heads) * key_size
    return query + shared, key + shared, value + at * value_size + column, log_decay + at, beta + at


@compiled
def _step(token: Token, size: int, delta: int, before: Pointer, after: Pointer) -> tuple[Vec, Vec]:
    """Carry a strip through one token. Returns the output, and what `beta` multiplied."""
    query, key, value, log_decay, beta = token
    decay = exp(splat(log_decay[0]))
    change = load(value)
    if delta:
        a = b = c = d = splat(0.0)  # several sums, so that none waits for the one before
        for k in range(0, size, 4):
            rows = before + k * LANES
            a = fma(load(rows), key[k], a)
            b = fma(load(rows + LANES), key[k + 1], b)
            c = fma(load(rows + 2 * LANES), key[k + 2], c)
            d = fma(load(rows + 3 * LANES), key[k + 3], d)
        change -= ((a + b) + (c + d)) * decay
    added = change * beta[0]
    even = odd = splat(0.0)
    for k in range(0, size, 2):
        at = k * LANES
        first = fma(added, key[k], load(before + at) * decay)
        second = fma(added, key[k + 1], load(before + at + LANES) * decay)
        store(after + at, first)
        store(after + at + LANES, second)
        even = fma(first, query[k], even)
        odd = fma(second, query[k + 1], odd)
    return even + odd, change


@compiled
def _step_back(
    token: Token, gradients: Token, size: int, delta: int, before: Pointer, change: Vec, incoming: Vec, carried: Pointer
) -> None:
    """Turn `carried` from the gradient of the strip after a token, which lies behind `before`, into that before it."""
    query, key, _, log_decay, beta = token
    d_query, d_key, d_value, d_log_decay, d_beta = gradients
    after = before + size * LANES
    products = spare_tile()
    d_added = splat(0.0)
    for first in range(0, size, LANES):
        for lane in range(LANES):
            k = first + lane
            gradient = fma(incoming, query[k], load(carried + k * LANES))
            store(carried + k * LANES, gradient)
            d_added = fma(gradient, key[k], d_added)
            store(products + lane * LANES, load(after + k * LANES) * incoming)
        store(d_query + first, load(d_query + first) + lane_sums(products))
    store(d_value, d_added * beta[0])
    d_beta[0] += lane_sum(d_added * change)

    decay = exp(splat(log_decay[0]))
    added = change * beta[0]
    d_recalled = d_added * -beta[0] if delta else splat(0.0)
    through_decay = d_recalled * decay
    d_decay = splat(0.0)
    for first in range(0, size, LANES):
        for lane in range(LANES):
            k = first + lane
            gradient = load(carried + k * LANES)
            state = load(before + k * LANES)
            store(products + lane * LANES, fma(state, through_decay, gradient * added))
            gradient = fma(d_recalled, key[k], gradient) * decay
            store(carried + k * LANES, gradient)
            d_decay = fma(gradient, state, d_decay)
        store(d_key + first, load(d_key + first) + lane_sums(products))
    d_log_decay[0] += lane_sum(d_decay)


@Kernel
def _forward(
    thread: Thread, query: Floats, key: Floats, value: Floats, log_decay: Floats, beta: Floats,
    key_heads: int, key_size: int, heads: int, value_size: int, delta: int,
    table: Integers, segments: int, states: Floats, space: Floats, output: Floats,
) -> None:  # fmt: skip
    inputs = query, key, value, log_decay, beta
    sizes = key_heads, key_size, heads, value_size
    whole = key_size * value_size
    working = space + thread[0] * whole
    while True:
        task = next_task(segments * heads, thread)
        if task < 0:
            return
        segment, head = divmod(task, heads)
        start, stop = table[4 * segment], table[4 * segment + 1]
        source = states + (table[4 * segment + 2] * heads + head) * whole
        target = states + (table[4 * segment + 3] * heads + head) * whole
        for first in range(start, stop, BLOCK):
            for column in range(0, value_size, LANES):
                for row in range(first, min(stop, first + BLOCK)):
                    before = (source if row == start else working) + column * key_size
                    after = (target if row == stop - 1 else working) + column * key_size
                    result, _ = _step(_token(inputs, sizes, row, head, column), key_size, delta, before, after)
                    store(output + (row * heads + head) * value_size + column, result)


@Kernel
def _backward(
    thread: Thread, query: Floats, key: Floats, value: Floats, log_decay: Floats, beta: Floats,
    key_heads: int, key_size: int, heads: int, value_size: int, delta: int,
    table: Integers, segments: int, states: Floats, space: Floats, room: int, d_output: Floats, carried: Floats,
    d_query: Floats, d_key: Floats, d_value: Floats, d_log_decay: Floats, d_beta: Floats,
) -> None:  # fmt: skip
    inputs = query, key, value, log_decay, beta
    gradients = d_query, d_key, d_value, d_log_decay, d_beta
    sizes = key_heads, key_size, heads, value_size
    whole, strip = key_size * value_size, key_size * LANES
    changes = space + thread[0] * room
    strips = changes + (BLOCK + 1) * LANES  # before each token of a block, and after its last
    checkpoints = strips + (BLOCK + 1) * strip
    while True:
        task = next_task(segments * heads, thread)
        if task < 0:
            return
        segment, head = divmod(task, heads)
        start, stop = table[4 * segment], table[4 * segment + 1]
        blocks = ceil_div(stop - start, BLOCK)
        copy(states + (table[4 * segment + 2] * heads + head) * whole, 0, checkpoints, 0, 1, whole)
        for block in range(blocks - 1):
            for column in range(0, value_size, LANES):
                before = checkpoints + block * whole + column * key_size
                after = before + whole
                for row in range(start + block * BLOCK, start + (block + 1) * BLOCK):
                    _step(_token(inputs, sizes, row, head, column), key_size, delta, before, after)
                    before = after

        for block in range(blocks - 1, -1, -1):
            first = start + block * BLOCK
            count = min(BLOCK, stop - first)
            for column in range(0, value_size, LANES):
                copy(checkpoints + block * whole + column * key_size, 0, strips, 0, 1, strip)
                for index in range(count):
                    token = _token(inputs, sizes, first + index, head, column)
                    _, change = _step(token, key_size, delta, strips + index * strip, strips + (index + 1) * strip)
                    store(changes + index * LANES, change)
                for index in range(count - 1, -1, -1):
                    row = first + index
                    _step_back(
                        _token(inputs, sizes, row, head, column),
                        _token(gradients, (heads, key_size, heads, value_size), row, head, column),
                        key_size, delta, strips + index * strip, load(changes + index * LANES),
                        load(d_output + (row * heads + head) * value_size + column),
                        carried + task * whole + column * key_size,
                    )  # fmt: skip
