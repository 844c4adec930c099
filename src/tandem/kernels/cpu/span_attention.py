"""Attention over a packed tree or a cache, and its gradient."""

import functools
from typing import Any

import torch
from torch import Tensor

from tandem.errors import TandemError
from tandem.kernels.cpu.attention_block import (
    KEYS_AT_ONCE,
    MAX_KEY_ROWS,
    PACE,
    RUNS_SPACE,
    Runs,
    dot_with_rows,
    find_runs,
    run_rows,
    runs_in_cache,
    sum_of_rows,
    to_weights,
)
from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, ceil_div, compiled, next_task
from tandem.kernels.cpu.matmul import column_sums
from tandem.kernels.cpu.memory import empty, workspace
from tandem.kernels.cpu.simd import LANES, Pointer, Vec, fma, load, spare_lanes, splat, store
from tandem.kernels.cpu.tile import ADD, TILE_ROWS, WIDE, wide_tile
from tandem.kernels.cpu.vectors import clear, copy, exp, transpose, write
from tandem.kernels.interface import PAGE_SIZE, KeySpans, differentiable

PARTS = 4  # separate sums of a key's gradient; fixed, so that threads do not change the total
SPARE_ROWS = 3 * LANES + KEYS_AT_ONCE  # of each thread: a block in three forms, and some keys or values
NO_PAGES = torch.zeros(1, dtype=torch.int64, device="cpu")
NO_SINKS = torch.zeros(1, dtype=torch.float32, device="cpu")

Heads = tuple[Pointer, int, int]  # queries or outputs of one key head: the first element, row stride and head stride


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: KeySpans,
    scale: float,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from each query to the keys of its spans."""
    fits = key.shape[:2] == value.shape[:2] and query.shape[2] == key.shape[2] and len(query) % len(key) == 0
    key_rows = key.shape[1] if spans.resident else spans.key_rows
    if not fits or len(spans.bounds) != query.shape[1] or key_rows > min(key.shape[1], MAX_KEY_ROWS):
        raise ValueError(f"queries {tuple(query.shape)} and keys {tuple(key.shape)} do not fit their spans")
    if spans.pages is not None and len(spans.pages) * PAGE_SIZE > MAX_KEY_ROWS:
        raise TandemError("Too many long samples decode at once for the CPU kernels. Lower generator.max_batch_size.")
    query, key, value = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value))
    run = _Attention.apply if differentiable(query, key, value, sinks) else _attend
    return run(query, key, value, None if sinks is None else sinks.contiguous(), spans, scale, softcap)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, spans: KeySpans, scale: float, softcap: float
) -> Tensor:
    output = empty(query.shape[1], len(query), value.shape[2])
    pages = (NO_PAGES, 0) if spans.pages is None else (spans.pages, 1)
    _forward(*_operands(query, key, value, spans), scale, softcap, *_optional(sinks), *pages, output)
    return output


def _optional(sinks: Tensor | None) -> tuple[Tensor, bool]:
    return (NO_SINKS, False) if sinks is None else (sinks, True)


def _bounds(spans: KeySpans) -> Tensor:
    return spans.bounds.contiguous()


@compiled
def _thread_space(width: int, keys_space: int) -> int:
    """Count the floats of one thread's scratch memory: its runs, its spare rows, and three sets of scores."""
    return RUNS_SPACE + SPARE_ROWS * width + 3 * keys_space


def _operands(query: Tensor, key: Tensor, value: Tensor, spans: KeySpans) -> tuple[Any, ...]:
    width = ceil_div(max(key.shape[2], value.shape[2]), WIDE) * WIDE
    keys_space = min(LANES, len(spans.bounds)) * spans.longest * LANES
    return (
        *(part for tensor in (query, key, value) for part in (tensor, tensor.stride(0), tensor.stride(1))),
        spans.derived(_bounds), query.shape[1], len(key), len(query) // len(key), key.shape[2], value.shape[2],
        workspace(_thread_space(width, keys_space)), width, keys_space,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.settings = settings
        return _attend(query, key, value, sinks, *settings)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks), (spans, scale, softcap) = ctx.saved_tensors, ctx.settings
        operands = _operands(query, key, value, spans)
        d_query = empty(query.shape[1], len(query), query.shape[2])
        parts = empty(PARTS, 2, *key.shape[:2], operands[-2])
        by_query = empty(*d_query.shape[:2])  # the sinks' gradients
        gradients = d_output.contiguous(), d_query, by_query, parts
        _backward(*operands, scale, softcap, *_optional(sinks), *gradients, key.shape[1])
        d_key, d_value = functools.reduce(Tensor.add_, parts)
        d_inputs = d_query.transpose(0, 1), d_key[..., : key.shape[2]], d_value[..., : value.shape[2]]
        return *d_inputs, None if sinks is None else column_sums(by_query), None, None, None


@compiled
def _gather(
    heads: Heads, first: int, count: int, group: int, size: int, width: int, rows: Pointer, lanes: Pointer
) -> None:
    """Copy a block's queries to `rows`, as [LANES, width], and to `lanes`, as [size, LANES]."""
    clear(rows, LANES * width)
    for lane in range(count):
        token, head = divmod(first + lane, group)
        copy(heads[0] + token * heads[1] + head * heads[2], 0, rows + lane * width, 0, 1, size)
    transpose(rows, width, lanes, LANES, LANES, size)


@compiled
def _scatter(heads: Heads, first: int, count: int, group: int, size: int, width: int, rows: Pointer, by: Vec) -> None:
    """Write a block's results from `rows`, each divided by its lane of `by`."""
    divisors = spare_lanes()
    store(divisors, by)
    for lane in range(count):
        token, head = divmod(first + lane, group)
        target = heads[0] + token * heads[1] + head * heads[2]
        for d in range(0, size, LANES):
            write(target + d, size - d, load(rows + lane * width + d) / divisors[lane])


@compiled
def _sink_weights(sinks: Pointer, first: int, group: int, peak: Vec) -> Vec:
    """Return the softmax weight of each lane's sink, beside that of 1 for its highest score."""
    lanes = spare_lanes()
    for lane in range(LANES):
        lanes[lane] = sinks[(first + lane) % group]
    return exp(load(lanes) - peak)


@Kernel
def _forward(
    thread: Thread,
    query: Floats, query_head: int, query_row: int, key: Floats, key_head: int, key_row: int,
    value: Floats, value_head: int, value_row: int,
    bounds: Integers, tokens: int, key_heads: int, group: int, key_size: int, value_size: int,
    space: Floats, width: int, keys_space: int, scale: float, softcap: float,
    sinks: Floats, has_sinks: int, pages: Integers, is_paged: int, output: Floats,
) -> None:  # fmt: skip
    space = space + thread[0] * _thread_space(width, keys_space)
    rows = space + RUNS_SPACE
    lanes, spare, weights = rows + width * LANES, rows + 3 * width * LANES, rows + SPARE_ROWS * width
    blocks = ceil_div(tokens * group, LANES)
    while True:
        task = next_task(key_heads * blocks, thread)
        if task < 0:
            return
        head, first = task // blocks, task % blocks * LANES
        count = min(LANES, tokens * group - first)
        queries = (query + head * group * query_head, query_row, query_head)
        outputs = (output + head * group * value_size, key_heads * group * value_size, value_size)

        runs = find_runs(bounds, first, count, group, space)
        stored = runs_in_cache(runs, pages, weights + 2 * keys_space) if is_paged else runs
        _gather(queries, first, count, group, key_size, width, rows, lanes)
        dot_with_rows(stored, (key + head * key_head, key_row, key_size), lanes, weights)
        _, peak, total = to_weights(runs, weights, weights + keys_space, scale, softcap)
        if has_sinks:
            total += _sink_weights(sinks + head * group, first, group, peak)
        sum_of_rows(stored, (value + head * value_head, value_row, value_size), weights, rows, width, spare)
        _scatter(outputs, first, count, group, value_size, width, rows, total)


@Kernel
def _backward(
    thread: Thread,
    query: Floats, query_head: int, query_row: int, key: Floats, key_head: int, key_row: int,
    value: Floats, value_head: int, value_row: int,
    bounds: Integers, tokens: int, key_heads: int, group: int, key_size: int, value_size: int,
    space: Floats, width: int, keys_space: int, scale: float, softcap: float,
    sinks: Floats, has_sinks: int, d_output: Floats, d_query: Floats, d_sinks: Floats, parts: Floats, key_rows: int,
) -> None:  # fmt: skip
    space = space + thread[0] * _thread_space(width, keys_space)
    query_rows = space + RUNS_SPACE
    d_output_rows, lanes = query_rows + width * LANES, query_rows + 2 * width * LANES
    spare, weights = query_rows + 3 * width * LANES, query_rows + SPARE_ROWS * width
    slopes, d_scores = weights + keys_space, weights + 2 * keys_space
    while True:
        task = next_task(key_heads * PARTS, thread)
        if task < 0:
            return
        head, part = divmod(task, PARTS)
        queries = (query + head * group * query_head, query_row, query_head)
        d_outputs = (d_output + head * group * value_size, key_heads * group * value_size, value_size)
        d_queries = (d_query + head * group * key_size, key_heads * group * key_size, key_size)
        keys, values = (key + head * key_head, key_row, key_size), (value + head * value_head, value_row, value_size)
        d_key = parts + (2 * part * key_heads + head) * key_rows * width
        d_value = d_key + key_heads * key_rows * width
        clear(d_key, key_rows * width)
        clear(d_value, key_rows * width)

        for first in range(part * LANES, tokens * group, PARTS * LANES):
            count = min(LANES, tokens * group - first)
            runs = find_runs(bounds, first, count, group, space)
            _gather(queries, first, count, group, key_size, width, query_rows, lanes)
            dot_with_rows(runs, keys, lanes, weights)
            visible, peak, total = to_weights(runs, weights, slopes, scale, softcap)
            sink = _sink_weights(sinks + head * group, first, group, peak) if has_sinks else splat(0.0)
            _gather(d_outputs, first, count, group, value_size, width, d_output_rows, lanes)
            dot_with_rows(runs, values, lanes, d_scores)

            expected, inverse = splat(0.0), 1.0 / (total + sink)
            for at in range(0, visible * LANES, LANES):
                store(weights + at, load(weights + at) * inverse)
                expected = fma(load(weights + at), load(d_scores + at), expected)
            for at in range(0, visible * LANES, LANES):
                d_score = load(weights + at) * (load(d_scores + at) - expected) * scale
                store(d_scores + at, d_score * load(slopes + at) if softcap else d_score)
            if has_sinks:
                store(lanes, 0.0 - sink * inverse * expected)
                for lane in range(count):
                    token, own = divmod(first + lane, group)
                    d_sinks[(token * key_heads + head) * group + own] = lanes[lane]

            _add_to_rows(runs, weights, d_output_rows, count, width, d_value)
            _add_to_rows(runs, d_scores, query_rows, count, width, d_key)
            sum_of_rows(runs, keys, d_scores, query_rows, width, spare)
            _scatter(d_queries, first, count, group, key_size, width, query_rows, splat(1.0))


@compiled
def _add_to_rows(runs: Runs, weights: Pointer, rows: Pointer, count: int, width: int, gradient: Pointer) -> None:
    """gradient[key] += sum over the first `count` lanes of weights[key, lane] * rows[lane]"""
    for index in range(runs[1]):
        start, stop = run_rows(runs, index)
        for key in range(start, stop, TILE_ROWS):
            keys = min(TILE_ROWS, stop - key)
            for d in range(0, width, WIDE):
                b, c = rows + d, gradient + key * width + d
                upcoming = gradient + (key + 2 * TILE_ROWS) * width + d * TILE_ROWS
                if keys == TILE_ROWS and count == LANES:  # so short a product is mostly set-up, unless it is constant
                    wide_tile(weights, LANES, 1, b, width, c, width, TILE_ROWS, LANES, ADD, upcoming, PACE)
                else:
                    wide_tile(weights, LANES, 1, b, width, c, width, keys, count, ADD, upcoming, PACE)
            weights = weights + keys * LANES
