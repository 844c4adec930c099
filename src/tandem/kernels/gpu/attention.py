"""One attention for packed trees and for the cache. `attention_tiles` says why both get the same bits."""

import itertools
from typing import Any

import torch
import triton
from torch import Tensor

from tandem.kernels.gpu.attention_forward import attend, merge_segments
from tandem.kernels.gpu.attention_gradient import key_gradients, query_gradients, readers
from tandem.kernels.gpu.common import launch
from tandem.kernels.gpu.elementwise import elementwise
from tandem.kernels.interface import KEY_SEGMENT, KeySpans, compute_type, differentiable

ENOUGH_PROGRAMS = 256  # to occupy a GPU; with fewer, tiles are left partly empty to make more of them
SPLIT_PROGRAMS = 2048  # a decode step with fewer splits its keys, up to this many; some find no keys, and end at once
MERGE_LANES = 16
GRADIENT_LANES = 32  # a program that sums the gradients of keys and of values has few registers left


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
    if not fits or len(spans.bounds) != query.shape[1] or (not spans.resident and spans.key_rows > key.shape[1]):
        raise ValueError(f"queries {tuple(query.shape)} and keys {tuple(key.shape)} do not fit their spans")
    rounded = (tensor.to(compute_type(value)) for tensor in (query, key, value))
    query, key, value = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in rounded)
    if differentiable(query, key, value, sinks):
        return _Attention.apply(query, key, value, sinks, spans, scale, softcap)
    return _attend(query, key, value, sinks, spans, scale, softcap)[0]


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


def _pages(spans: KeySpans, device: torch.device) -> Tensor | None:
    return None if spans.pages is None else spans.pages.to(device)


def _tiles(spans: KeySpans, group: int, filled: int, device: torch.device) -> Tensor:
    """The first lane of each tile, and an end. A tile has at most `filled` lanes.

    A program walks its tile's samples in turn. Over a cache they have few queries and many keys, so none shares a tile.
    """
    lanes = len(spans.bounds) * group
    if spans.resident or spans.pages is None:
        return torch.arange(0, lanes + filled, filled, dtype=torch.int32, device=device)
    own_start = spans.bounds[:, 2]
    samples = itertools.pairwise([0, *((own_start.diff().nonzero()[:, 0] + 1) * group).tolist(), lanes])
    firsts = [first for start, stop in samples for first in range(start, stop, filled)]
    return torch.tensor([*firsts, lanes], dtype=torch.int32, device=device)


def _sibling_tiles(spans: KeySpans, group: int, filled: int) -> Tensor:
    """As `_tiles`, but each holds neighbours with one prompt. The device works them out, and those left are empty."""
    prompts = spans.bounds[:, :2]
    lane = torch.arange(len(prompts) * group, device=prompts.device).view(-1, group)
    first_sibling = (lane[:, :1] * (prompts != prompts.roll(1, 0)).any(1, keepdim=True)).cummax(0).values
    tiles_begun = ((lane - first_sibling) % filled == 0).flatten().cumsum(0)
    tile = torch.arange(len(prompts) * triton.cdiv(group, filled) + 1, device=prompts.device)
    return torch.searchsorted(tiles_begun, tile, right=True, out_int32=True)


def _hidden(spans: KeySpans, device: torch.device) -> Tensor:
    """How many keys at the start of each query's sequence lie before its window."""
    if spans.before_window is None:
        return torch.zeros(len(spans.bounds), dtype=torch.int32, device=device)
    return (spans.bounds - spans.before_window.bounds)[:, ::2].sum(1).to(device, torch.int32)


def _walk(spans: KeySpans, device: torch.device) -> tuple[Tensor, Tensor]:
    return (spans.before_window or spans).derived(_bounds, device), spans.derived(_hidden, device)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, spans: KeySpans, scale: float, softcap: float
) -> tuple[Tensor, Tensor]:
    heads, tokens, _ = query.shape
    settings = _settings(query, value, softcap) | {"SEGMENT": KEY_SEGMENT}
    group = settings["GROUP"]
    device = query.device
    whole = spans.before_window or spans
    tokens_in_tile = 1 if spans.resident else max(1, tokens * len(key) // ENOUGH_PROGRAMS)
    tiles = whole.derived(_tiles, group, min(settings["LANES"], group * tokens_in_tile), device)

    output = query.new_empty(tokens, heads, value.shape[2])
    log_totals = query.new_empty(tokens, heads, dtype=torch.float32)
    segments = 1 if spans.pages is None else triton.cdiv(whole.longest, KEY_SEGMENT)
    splits = max(1, min(segments, SPLIT_PROGRAMS // max(1, tokens * len(key))))
    # On a GPU with room for every program at once, a second launch would cost more than it saves.
    shares_prompts = spans.resident and spans.pages is not None and tokens * len(key) > ENOUGH_PROGRAMS
    keeps_sums = shares_prompts or splits > 1
    sums = [log_totals.new_empty(tokens, heads, segments, size) if keeps_sums else None for size in (value.shape[2], 2)]

    def run(part: str, tiles: Tensor) -> None:
        launch(
            attend, (len(tiles) - 1, len(key), splits),
            *_operands(query, key, value), *_walk(spans, device), tokens * group, tiles, whole.derived(_pages, device),
            scale, output, log_totals, *sums, segments, PART=part, **settings,
        )  # fmt: skip

    if shares_prompts:
        run("prompt", whole.derived(_sibling_tiles, group, settings["LANES"]))
    run("rest" if shares_prompts else "all", tiles)
    if keeps_sums:
        sizes = {name: settings[name] for name in ("HEADS", "VALUE_SIZE", "VALUE_WIDTH", "SEGMENT")}
        launch(
            merge_segments, (triton.cdiv(tokens * heads, MERGE_LANES),),
            *_walk(spans, device), tokens * heads, output, log_totals, *sums, segments, LANES=MERGE_LANES, **sizes,
        )  # fmt: skip
    if sinks is None:
        return output, log_totals
    share = elementwise(log_totals - sinks, "sigmoid")  # of each softmax, what its sink leaves to the keys
    return output.mul_(share[..., None]), log_totals


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *options: Any) -> Tensor:
        output, log_totals = _attend(query, key, value, sinks, *options)
        log_totals = log_totals if sinks is None else log_totals.logaddexp(sinks)
        ctx.save_for_backward(query, key, value, sinks, output, log_totals)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, output, log_totals), (spans, scale, softcap) = ctx.saved_tensors, ctx.options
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
        d_sinks = None if sinks is None else -((sinks - log_totals).exp() * by_lane[2]).sum(0)
        return d_query.transpose(0, 1), d_key.transpose(0, 1), d_value.transpose(0, 1), d_sinks, None, None, None
