"""All that lies between a layer's projections and its attention, in one launch: norms, rotation and the cache write."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.attention_tiles import load_rows, store_rows
from tandem.kernels.gpu.common import Scalar, launch
from tandem.kernels.gpu.normalization import norm_gradients
from tandem.kernels.interface import CacheWrite, Heads, compute_type, differentiable

TILE_SIZE = 1024  # elements in each half of a program's heads


def attention_inputs(
    query: Heads, key: Heads, value: Tensor, cos: Tensor, sin: Tensor, cache: CacheWrite | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize and rotate queries and keys. With a cache, write to it, and return all its keys and values."""
    _check_shapes(query, key, value, cos, sin, cache)
    dtype = compute_type(value)
    cos, sin = cos.contiguous(), sin.contiguous()
    if cache is not None:
        return _rotated(query, key, cos, sin, dtype, cache=cache, value=value)[0], cache.keys, cache.values
    if differentiable(query.x, query.weight, key.x, key.weight):
        queries, keys = _Rotate.apply(*query, *key, cos, sin, dtype)
        return queries, keys, value
    return *_rotated(query, key, cos, sin, dtype), value


def _check_shapes(query: Heads, key: Heads, value: Tensor, cos: Tensor, sin: Tensor, cache: CacheWrite | None) -> None:
    rows, size = cos.shape
    fits = size % 2 == 0 and query.x.shape[1:] == key.x.shape[1:] == sin.shape == (rows, size)
    fits &= value.shape[:2] == key.x.shape[:2]
    fits &= all(heads.weight is None or heads.weight.shape == (size,) for heads in (query, key))
    if cache is not None:
        fits &= cache.rows.shape == (rows,)
        fits &= cache.keys.shape[::2] == key.x.shape[::2] and cache.values.shape[::2] == value.shape[::2]
    if not fits or differentiable(cos, sin):
        raise ValueError(f"cannot rotate {tuple(query.x.shape)} and {tuple(key.x.shape)} by {tuple(cos.shape)}")


def _strided(x: Tensor | None) -> tuple[Any, ...]:
    """[heads, rows, size] as the kernel takes it."""
    if x is None:
        return None, 0, 0
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)


def _rotated(
    query: Heads, key: Heads, cos: Tensor, sin: Tensor, dtype: torch.dtype,
    *, cache: CacheWrite | None = None, value: Tensor | None = None, back: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tokens, size = cos.shape
    query_heads = len(query.x)
    key_heads = len(key.x)
    queries = cos.new_empty(tokens, query_heads, size, dtype=dtype).transpose(0, 1)
    keys, values, rows = cache or (cos.new_empty(tokens, key_heads, size, dtype=dtype).transpose(0, 1), None, None)
    value_size = 1 if value is None else value.shape[2]
    width = triton.next_power_of_2(size // 2)
    lanes = max(1, TILE_SIZE // width)
    launch(
        _rotate, (triton.cdiv(tokens * query_heads, lanes) + triton.cdiv(tokens * key_heads, lanes),),
        *_strided(query.x), query.weight, query.eps, *_strided(queries),
        *_strided(key.x), key.weight, key.eps, *_strided(keys), *_strided(value), *_strided(values),
        cos, sin, tokens, rows, 0 if rows is None else rows.stride(0),
        QUERY_HEADS=query_heads, KEY_HEADS=key_heads, HALF=size // 2, WIDTH=width, LEVELS=width.bit_length() - 1,
        VALUE_SIZE=value_size, VALUE_WIDTH=triton.next_power_of_2(value_size), LANES=lanes, BACK=back,
    )  # fmt: skip
    return queries, keys


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, query_weight: Tensor | None, query_eps: float,
        key: Tensor, key_weight: Tensor | None, key_eps: float, cos: Tensor, sin: Tensor, dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        normalized = (None if query_weight is None else query, None if key_weight is None else key)
        ctx.save_for_backward(cos, sin, *normalized, query_weight, key_weight)
        ctx.eps = query_eps, key_eps
        return _rotated(Heads(query, query_weight, query_eps), Heads(key, key_weight, key_eps), cos, sin, dtype)

    @staticmethod
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, query, key, query_weight, key_weight = ctx.saved_tensors
        d_query, d_key = _rotated(Heads(d_query), Heads(d_key), cos, sin, d_query.dtype, back=True)
        return (
            *_through_norm(d_query, query, query_weight, ctx.eps[0]),
            *_through_norm(d_key, key, key_weight, ctx.eps[1]),
            None, None, None,
        )  # fmt: skip


def _through_norm(dy: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor | None, ...]:
    """The gradients of the fields of `Heads`."""
    if weight is None:
        return dy, None, None
    dx, d_weight = norm_gradients(dy.transpose(0, 1), x.transpose(0, 1), weight, eps, False)
    return dx.transpose(0, 1), d_weight, None


@triton.jit(do_not_specialize=["tokens", "rows_stride"], do_not_specialize_on_alignment=["rows"])
def _rotate(
    query: tl.tensor, query_head: Scalar, query_row: Scalar, query_weight: tl.tensor, query_eps: Scalar,
    queries: tl.tensor, queries_head: Scalar, queries_row: Scalar,
    key: tl.tensor, key_head: Scalar, key_row: Scalar, key_weight: tl.tensor, key_eps: Scalar,
    keys: tl.tensor, keys_head: Scalar, keys_row: Scalar,
    value: tl.tensor, value_head: Scalar, value_row: Scalar, values: tl.tensor, values_head: Scalar, values_row: Scalar,
    cos: tl.tensor, sin: tl.tensor, tokens: Scalar, rows: tl.tensor, rows_stride: Scalar,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, LEVELS: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, LANES: tl.constexpr, BACK: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one head of one token. The first programs take the queries, and the others the keys and values."""
    query_programs = (tokens * QUERY_HEADS + LANES - 1) // LANES
    if tl.program_id(0) < query_programs:
        token, head, used = _lanes(tl.program_id(0), tokens, QUERY_HEADS, LANES)
        source = query + head * query_head + token * query_row
        target = queries + head * queries_head + token * queries_row
        _rotate_heads(source, target, token, used, query_weight, query_eps, cos, sin, HALF, WIDTH, LEVELS, BACK)
    else:
        token, head, used = _lanes(tl.program_id(0) - query_programs, tokens, KEY_HEADS, LANES)
        row = token
        if rows is not None:
            row = tl.load(rows + token * rows_stride, used, 0)
            new = load_rows(value + head * value_head + token * value_row, used, VALUE_SIZE, VALUE_WIDTH)
            store_rows(values + head * values_head + row * values_row, new, used, VALUE_SIZE, VALUE_WIDTH)
        key_source = key + head * key_head + token * key_row
        key_target = keys + head * keys_head + row * keys_row
        _rotate_heads(key_source, key_target, token, used, key_weight, key_eps, cos, sin, HALF, WIDTH, LEVELS, BACK)


@triton.jit
def _lanes(program: Scalar, tokens: Scalar, HEADS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    lane = program.to(tl.int64) * LANES + tl.arange(0, LANES)
    return lane // HEADS, lane % HEADS, lane // HEADS < tokens


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, token: tl.tensor, used: tl.tensor, weight: tl.tensor, eps: Scalar,
    cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr, WIDTH: tl.constexpr, LEVELS: tl.constexpr, BACK: tl.constexpr,
) -> None:  # fmt: skip
    low, high = _halves(source, used, HALF, WIDTH)
    if weight is not None:
        factor = 1.0 / tl.sqrt(_pairwise_sum(low * low + high * high, WIDTH, LEVELS) / (2 * HALF) + eps)
        column = tl.arange(0, WIDTH)[None, :]
        low = low * factor * tl.load(weight + column, column < HALF, 0.0).to(tl.float32)
        high = high * factor * tl.load(weight + HALF + column, column < HALF, 0.0).to(tl.float32)
    low_cos, high_cos = _halves(cos + token * (2 * HALF), used, HALF, WIDTH)
    low_sin, high_sin = _halves(sin + token * (2 * HALF), used, HALF, WIDTH)
    if BACK:
        low_sin, high_sin = -high_sin, -low_sin
    store_rows(target, low * low_cos - high * low_sin, used, HALF, WIDTH)
    store_rows(target + HALF, high * high_cos + low * high_sin, used, HALF, WIDTH)


@triton.jit
def _halves(starts: tl.tensor, used: tl.tensor, HALF: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    low = load_rows(starts, used, HALF, WIDTH)
    high = load_rows(starts + HALF, used, HALF, WIDTH)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _pairwise_sum(x: tl.tensor, WIDTH: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Sum each row, neighbours first.

    The order of `tl.sum` follows the compiler's layout, which may differ between the binaries with and without a cache.
    """
    for level in tl.static_range(1, LEVELS + 1):
        x = tl.sum(tl.reshape(x, (x.shape[0], WIDTH >> level, 2)), 2)
    return x
