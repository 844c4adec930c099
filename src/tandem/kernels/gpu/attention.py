"""One attention for packed trees and for the cache. `attention_tiles` says why both get the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.attention_gradient import key_gradients, query_gradients, readers
from tandem.kernels.gpu.attention_tiles import (
    FAR,
    cache_rows,
    lanes_from,
    load_rows,
    next_stretch,
    rows_at,
    sequences,
    store_rows,
)
from tandem.kernels.gpu.common import Scalar, capped, differentiable, dot, launch
from tandem.kernels.interface import KeySpans, compute_type

ENOUGH_PROGRAMS = 256  # with fewer, as in a decode step, tiles are left partly empty to make more of them
GRADIENT_LANES = 32  # a program that sums the gradients of keys and of values has few registers left


def attention(query: Tensor, key: Tensor, value: Tensor, spans: KeySpans, scale: float, softcap: float) -> Tensor:
    """Attend from each query to the keys of its spans."""
    fits = key.shape[:2] == value.shape[:2] and query.shape[2] == key.shape[2] and len(query) % len(key) == 0
    if not fits or len(spans.bounds) != query.shape[1] or (not spans.resident and spans.key_rows > key.shape[1]):
        raise ValueError(f"queries {tuple(query.shape)} and keys {tuple(key.shape)} do not fit their spans")
    rounded = (tensor.to(compute_type(value)) for tensor in (query, key, value))
    query, key, value = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in rounded)
    if differentiable(query, key, value):
        return _Attention.apply(query, key, value, spans, scale, softcap)
    return _attend(query, key, value, spans, scale, softcap)[0]


def tiling(width: int, dtype: torch.dtype) -> dict[str, int]:
    """By head size and type alone. Each fits the 99 KiB of shared memory that every GPU since Ampere has."""
    if dtype == torch.float32:
        return {"LANES": 16, "KEYS": 32 if width <= 128 else 16, "num_warps": 4, "num_stages": 1}
    if width <= 128:
        return {"LANES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}
    return {"LANES": 32, "KEYS": 32, "num_warps": 4, "num_stages": 1}


def _settings(query: Tensor, value: Tensor, softcap: float) -> dict[str, Any]:
    key_width, value_width = (max(16, triton.next_power_of_2(tensor.shape[2])) for tensor in (query, value))
    return tiling(max(key_width, value_width), query.dtype) | {
        "HEADS": len(query),
        "GROUP": len(query) // len(value),
        "KEY_SIZE": query.shape[2],
        "KEY_WIDTH": key_width,
        "VALUE_SIZE": value.shape[2],
        "VALUE_WIDTH": value_width,
        "SOFTCAP": softcap,
    }


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Any]:
    return [part for tensor in (query, key, value) for part in (tensor, tensor.stride(0), tensor.stride(1))]


def _bounds(spans: KeySpans, device: torch.device) -> Tensor:
    return spans.bounds.to(device, torch.int32).contiguous()


def _pages(spans: KeySpans, device: torch.device) -> Tensor:
    """The kernel needs some tensor even where it reads none."""
    return (spans.bounds.new_zeros(1) if spans.pages is None else spans.pages).to(device)


def _walk(spans: KeySpans, device: torch.device) -> tuple[Tensor, int]:
    return (spans.before_window or spans).derived(_bounds, device), min(spans.window or FAR.value, FAR.value)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, spans: KeySpans, scale: float, softcap: float
) -> tuple[Tensor, Tensor]:
    (heads, tokens, _), settings = query.shape, _settings(query, value, softcap)
    output = query.new_empty(tokens, heads, value.shape[2])
    log_totals = query.new_empty(tokens, heads, dtype=torch.float32)
    lanes = tokens * settings["GROUP"]
    filled = min(settings["LANES"], settings["GROUP"] * max(1, tokens * len(key) // ENOUGH_PROGRAMS))
    launch(
        _forward, (triton.cdiv(lanes, filled), len(key)),
        *_operands(query, key, value), *_walk(spans, query.device), lanes, filled, scale, output, log_totals,
        spans.derived(_pages, query.device), PAGED=spans.pages is not None, **settings,
    )  # fmt: skip
    return output, log_totals


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        output, log_totals = _attend(query, key, value, *options)
        ctx.save_for_backward(query, key, value, output, log_totals)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, log_totals), (spans, scale, softcap) = ctx.saved_tensors, ctx.options
        operands, settings, device = _operands(query, key, value), _settings(query, value, softcap), query.device
        d_query, d_key, d_value = (x.new_empty(x.shape[1], len(x), x.shape[2]) for x in (query, key, value))
        by_lane = d_output.contiguous(), log_totals, torch.empty_like(log_totals)
        lanes, rows = query.shape[1] * settings["GROUP"], key.shape[1]
        launch(
            query_gradients, (triton.cdiv(lanes, settings["LANES"]), len(key)),
            *operands, *_walk(spans, device), lanes, scale, output, *by_lane, d_query, **settings,
        )  # fmt: skip
        ranges = spans.derived(readers, rows, settings["KEYS"], device)
        launch(
            key_gradients, (len(ranges), len(key)),
            *operands, spans.derived(_bounds, device), ranges, rows, scale, *by_lane, d_key, d_value,
            **settings | {"LANES": min(settings["LANES"], GRADIENT_LANES)},
        )  # fmt: skip
        return d_query.transpose(0, 1), d_key.transpose(0, 1), d_value.transpose(0, 1), None, None, None


@triton.jit(do_not_specialize=["window", "lanes", "filled"])
def _forward(
    query: tl.tensor, query_head: Scalar, query_row: Scalar, key: tl.tensor, key_head: Scalar, key_row: Scalar,
    value: tl.tensor, value_head: Scalar, value_row: Scalar,
    bounds: tl.tensor, window: Scalar, lanes: Scalar, filled: Scalar, scale: Scalar,
    output: tl.tensor, log_totals: tl.tensor, pages: tl.tensor, PAGED: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, SOFTCAP: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    first, shared_head = tl.program_id(0) * filled, tl.program_id(1).to(tl.int64)
    token, head, used = lanes_from(first, tl.minimum(first + filled, lanes), shared_head, GROUP, LANES)
    queries = load_rows(query + head * query_head + token.to(tl.int64) * query_row, used, KEY_SIZE, KEY_WIDTH)
    shared_start, shared, own_start, done, length = sequences(bounds, token, used, window)

    peak = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a lane that has seen nothing yet makes no NaN
    total = tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, VALUE_WIDTH), tl.float32)
    while tl.max(length - done, 0) > 0:
        trunk_start, trunk, branch_start, until, start, stop = next_stretch(
            bounds, token, shared_start, shared, own_start, done, length, KEYS
        )
        for at in range(start, stop, KEYS):
            position = at + tl.arange(0, KEYS)
            row = rows_at(position, trunk_start, trunk, branch_start)
            if PAGED:
                row = cache_rows(row, position < stop, pages)
            keys = load_rows(key + shared_head * key_head + row * key_row, position < stop, KEY_SIZE, KEY_WIDTH)
            scores = capped(dot(queries, tl.trans(keys), tl.zeros((LANES, KEYS), tl.float32)) * scale, SOFTCAP)
            visible = (done[:, None] <= position[None, :]) & (position[None, :] < until[:, None])
            scores = tl.where(visible, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            values = load_rows(
                value + shared_head * value_head + row * value_row, position < stop, VALUE_SIZE, VALUE_WIDTH
            )
            mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
            total = total * fade + tl.sum(weights, 1)
            peak = higher
        done = tl.maximum(done, until)

    place, total = token.to(tl.int64) * HEADS + head, tl.where(used, total, 1.0)
    store_rows(output + place * VALUE_SIZE, mixed / total[:, None], used, VALUE_SIZE, VALUE_WIDTH)
    tl.store(log_totals + place, peak + tl.log(total), used)
