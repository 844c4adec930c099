"""The gradient of attention. Each row of it has one program that sums it, in order, so it needs no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.attention_tiles import lanes_from, load_rows, next_stretch, rows_at, sequences, store_rows
from tandem.kernels.gpu.common import Scalar, capped, dot, through_cap
from tandem.kernels.interface import KeySpans


def readers(spans: KeySpans, rows: int, block: int, device: torch.device) -> Tensor:
    """For each block of key rows, a range of queries beyond which no shared span meets it, and one for own spans."""
    block_starts, limits = torch.arange(0, rows, block), []
    for start, stop in spans.bounds.T.reshape(2, 2, -1):
        furthest_so_far = stop.where(start < stop, 0).cummax(0).values
        earliest_to_come = start.where(start < stop, rows + block).flip(0).cummin(0).values.flip(0)
        limits.append(torch.searchsorted(furthest_so_far, block_starts, right=True))
        limits.append(torch.searchsorted(earliest_to_come, block_starts + block))
    return torch.stack(limits, dim=1).to(device, torch.int32)


@triton.jit(do_not_specialize=["lanes"])
def query_gradients(
    query: tl.tensor, query_head: Scalar, query_row: Scalar, key: tl.tensor, key_head: Scalar, key_row: Scalar,
    value: tl.tensor, value_head: Scalar, value_row: Scalar,
    bounds: tl.tensor, hidden: tl.tensor, lanes: Scalar, scale: Scalar, output: tl.tensor,
    d_output: tl.tensor, log_totals: tl.tensor, expectations: tl.tensor, d_query: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, SOFTCAP: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `expectations`: the mean gradient of each lane's weights, which `key_gradients` needs."""
    shared_head = tl.program_id(1).to(tl.int64)
    token, head, used = lanes_from(tl.program_id(0) * LANES, lanes, shared_head, GROUP, LANES)
    place = token.to(tl.int64) * HEADS + head
    queries = load_rows(query + head * query_head + token.to(tl.int64) * query_row, used, KEY_SIZE, KEY_WIDTH)
    incoming = load_rows(d_output + place * VALUE_SIZE, used, VALUE_SIZE, VALUE_WIDTH)
    outputs = load_rows(output + place * VALUE_SIZE, used, VALUE_SIZE, VALUE_WIDTH)
    expected = tl.sum(incoming.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(expectations + place, expected, used)
    log_total = tl.load(log_totals + place, used, 0.0)
    shared_start, shared, own_start, done, length = sequences(bounds, token, used, hidden)

    d_queries = tl.zeros((LANES, KEY_WIDTH), tl.float32)
    while tl.max(length - done, 0) > 0:
        trunk_start, trunk, branch_start, until, start, stop = next_stretch(
            bounds, token, shared_start, shared, own_start, done, length, KEYS
        )
        for at in range(start, stop, KEYS):
            position, zeros = at + tl.arange(0, KEYS), tl.zeros((LANES, KEYS), tl.float32)
            row = rows_at(position, trunk_start, trunk, branch_start)
            keys = load_rows(key + shared_head * key_head + row * key_row, position < stop, KEY_SIZE, KEY_WIDTH)
            values = load_rows(
                value + shared_head * value_head + row * value_row, position < stop, VALUE_SIZE, VALUE_WIDTH
            )
            scores = capped(dot(queries, tl.trans(keys), zeros) * scale, SOFTCAP)
            visible = (done[:, None] <= position[None, :]) & (position[None, :] < until[:, None])
            weights = tl.exp(tl.where(visible, scores - log_total[:, None], -float("inf")))
            d_scores = weights * (dot(incoming, tl.trans(values), zeros) - expected[:, None])
            d_queries = dot(through_cap(d_scores, scores, SOFTCAP).to(keys.dtype), keys, d_queries)
        done = tl.maximum(done, until)
    store_rows(d_query + place * KEY_SIZE, d_queries * scale, used, KEY_SIZE, KEY_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def key_gradients(
    query: tl.tensor, query_head: Scalar, query_row: Scalar, key: tl.tensor, key_head: Scalar, key_row: Scalar,
    value: tl.tensor, value_head: Scalar, value_row: Scalar,
    bounds: tl.tensor, ranges: tl.tensor, rows: Scalar, scale: Scalar,
    d_output: tl.tensor, log_totals: tl.tensor, expectations: tl.tensor, d_key: tl.tensor, d_value: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, SOFTCAP: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of one tile of keys and values."""
    block, shared_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = block * KEYS + tl.arange(0, KEYS)
    keys = load_rows(key + shared_head * key_head + row.to(tl.int64) * key_row, row < rows, KEY_SIZE, KEY_WIDTH)
    values = load_rows(
        value + shared_head * value_head + row.to(tl.int64) * value_row, row < rows, VALUE_SIZE, VALUE_WIDTH
    )
    d_keys = tl.zeros((KEYS, KEY_WIDTH), tl.float32)
    d_values = tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
    for span in range(0, 4, 2):  # shared, then own
        stop = tl.load(ranges + 4 * block + span + 1) * GROUP
        for first in range(tl.load(ranges + 4 * block + span) * GROUP, stop, LANES):
            token, head, used = lanes_from(first, stop, shared_head, GROUP, LANES)
            place, zeros = token.to(tl.int64) * HEADS + head, tl.zeros((KEYS, LANES), tl.float32)
            queries = load_rows(query + head * query_head + token.to(tl.int64) * query_row, used, KEY_SIZE, KEY_WIDTH)
            incoming = load_rows(d_output + place * VALUE_SIZE, used, VALUE_SIZE, VALUE_WIDTH)
            span_start = tl.load(bounds + 4 * token + span, used, 0)[None, :]
            span_stop = tl.load(bounds + 4 * token + span + 1, used, 0)[None, :]
            log_total = tl.load(log_totals + place, used, 0.0)[None, :]
            expected = tl.load(expectations + place, used, 0.0)[None, :]

            scores = capped(dot(keys, tl.trans(queries), zeros) * scale, SOFTCAP)
            visible = (span_start <= row[:, None]) & (row[:, None] < span_stop)
            weights = tl.exp(tl.where(visible, scores - log_total, -float("inf")))
            d_values = dot(weights.to(incoming.dtype), incoming, d_values)
            d_scores = weights * (dot(values, tl.trans(incoming), zeros) - expected)
            d_keys = dot(through_cap(d_scores, scores, SOFTCAP).to(queries.dtype), queries, d_keys)
    slot = row.to(tl.int64) * (HEADS // GROUP) + shared_head
    store_rows(d_key + slot * KEY_SIZE, d_keys * scale, row < rows, KEY_SIZE, KEY_WIDTH)
    store_rows(d_value + slot * VALUE_SIZE, d_values, row < rows, VALUE_SIZE, VALUE_WIDTH)
