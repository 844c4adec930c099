"""Stock operations for a GPU in bfloat16: those of `stock`, with PyTorch's FlashAttention, which needs no mask."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.errors import Unsupported
from tandem.kernels import stock
from tandem.kernels.interface import PAGE_SIZE, KeySpans, compute_type
from tandem.kernels.stock import (
    activate,
    adamw,
    causal_conv,
    elementwise,
    embed,
    expert_linear,
    gated_linear,
    gradient_norm,
    linear,
    linear_attention,
    new_cache,
    new_gradient,
    norm,
    release_memory,
    rotate,
    router_softmax,
    sample,
    token_logprobs,
    token_scores,
    weighted_sum,
)

EXACT = False
ON_DEVICE = True
MOST_SEQUENCES = 2**15  # in one call, whose grid of blocks has a 16-bit axis for them

__all__ = [
    "EXACT",
    "ON_DEVICE",
    "activate",
    "adamw",
    "attention",
    "causal_conv",
    "elementwise",
    "embed",
    "expert_linear",
    "gated_linear",
    "gradient_norm",
    "linear",
    "linear_attention",
    "new_cache",
    "new_gradient",
    "norm",
    "release_memory",
    "rotate",
    "router_softmax",
    "sample",
    "token_logprobs",
    "token_scores",
    "weighted_sum",
]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: KeySpans,
    scale: float,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from each query to the keys of its spans, with PyTorch's FlashAttention."""
    if spans.ahead is not None:
        raise Unsupported("FlashAttention cannot let the tokens of an image see each other")
    dtype, size = compute_type(value), query.shape[2]
    if dtype == torch.float32:  # only in start-up checks
        return stock.attention(query, key, value, spans, scale, softcap, sinks)
    if softcap or sinks is not None or size % 8 or size > 256 or value.shape[2] != size:
        raise Unsupported("FlashAttention takes no soft cap, no sinks, and one head size, a multiple of 8 up to 256")
    query, key, value = (tensor.to(dtype).transpose(0, 1) for tensor in (query, key, value))
    if spans.resident:
        return _decode(query, key, value, spans, scale)
    runs = (spans.before_window or spans).derived(_runs, query.device)
    window = {"window_size_left": spans.window - 1, "window_size_right": 0} if spans.window else {}
    return torch.ops.aten._flash_attention_forward(
        query.contiguous(), key.index_select(0, runs.key_rows), value.index_select(0, runs.key_rows),
        runs.query_starts, runs.key_starts, runs.most_queries, runs.most_keys, 0.0, True, False, scale=scale, **window,
    )[0]  # fmt: skip


@dataclass(frozen=True)
class Runs:
    """Each run of queries along a branch, as the end of a causal sequence with its own copy of the keys."""

    key_rows: Tensor
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


def _runs(spans: KeySpans, device: torch.device) -> Runs:
    bounds = spans.bounds
    ends = F.pad((bounds.diff(dim=0) != torch.tensor([0, 0, 0, 1])).any(1), (0, 1), value=True).nonzero()[:, 0]
    starts, stops = bounds[ends].view(-1, 2).unbind(1)  # each run's shared span, then its own
    offsets = F.pad((stops - starts).cumsum(0), (1, 0))
    rows = torch.arange(int(offsets[-1])) + (starts - offsets[:-1]).repeat_interleave(stops - starts)
    limits = F.pad(ends + 1, (1, 0)), offsets[::2].contiguous()
    query_starts, key_starts = (limit.to(device, torch.int32) for limit in limits)
    return Runs(
        spans.cache_rows(rows).to(device), query_starts, key_starts, *(int(limit.diff().max()) for limit in limits)
    )


def _decode(query: Tensor, key: Tensor, value: Tensor, spans: KeySpans, scale: float) -> Tensor:
    """Attend to each of a token's pages where it lies in the cache, and mix them by their softmax totals."""
    tokens, heads, size = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads  # the heads that share keys go in as the queries of one sequence
    query_starts, key_starts, lengths, empty = spans.derived(_pages_as_sequences, group)
    pieces = empty.shape[1]
    queries = query.reshape(tokens, 1, key_heads, group, size).transpose(2, 3).expand(-1, pieces, -1, -1, -1)
    parts = []
    for index, chunk in enumerate(queries.contiguous().view(-1, key_heads, size).split(MOST_SEQUENCES * group)):
        first = index * MOST_SEQUENCES
        count = len(chunk) // group
        parts.append(torch.ops.aten._flash_attention_forward(
            chunk, key, value, query_starts[: count + 1], key_starts[first : first + count + 1],
            group, PAGE_SIZE, 0.0, False, False, scale=scale, seqused_k=lengths[first : first + count],
        ))  # fmt: skip
    outputs = torch.cat([part[0] for part in parts])
    log_totals = torch.cat([part[1] for part in parts], dim=1)
    shares = log_totals.T.reshape(tokens, pieces, group, key_heads, 1).masked_fill(empty, -torch.inf).softmax(1)
    mixed = (outputs.view(tokens, pieces, group, key_heads, size) * shares).sum(1)
    return mixed.transpose(1, 2).reshape(tokens, heads, size).to(query.dtype)


def _pages_as_sequences(spans: KeySpans, group: int) -> tuple[Tensor, ...]:
    """Cut each token's two spans at page boundaries, into a fixed number of pieces, of which the last may be empty."""
    shared_start, shared_stop, own_start, own_stop = spans.bounds[:, :, None].unbind(1)
    piece = torch.arange(spans.longest // PAGE_SIZE + 4, device=spans.bounds.device)  # a span has two partial pages
    shared_pieces = (shared_stop + PAGE_SIZE - 1) // PAGE_SIZE - shared_start // PAGE_SIZE
    is_shared = piece < shared_pieces
    span_start = shared_start.where(is_shared, own_start)
    page_start = (span_start // PAGE_SIZE + piece.where(is_shared, piece - shared_pieces)) * PAGE_SIZE
    starts = page_start.maximum(span_start)
    lengths = (shared_stop.where(is_shared, own_stop).minimum(page_start + PAGE_SIZE) - starts).clamp(min=0)
    key_starts = spans.cache_rows(starts * (lengths > 0)).flatten().int()
    query_starts = torch.arange(len(key_starts) + 1, dtype=torch.int32, device=piece.device) * group
    return query_starts, F.pad(key_starts, (0, 1)), lengths.flatten().int(), (lengths == 0)[..., None, None, None]
