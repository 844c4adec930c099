"""Tandem's attention, plugged into `transformers`.

The model builds its masks as usual. What comes out is a `SpanMask`, which the model hands to each layer's attention.
That is how a layer's sliding window is known, even where only the mask says so.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from tandem.errors import Unsupported
from tandem.kernels import CacheWrite, Kernels, KeySpans, fuses
from tandem.model.deferred import pending_rotation

IMPLEMENTATION = "tandem"
HARMLESS_TENSORS = {"position_ids", "cache_position"}


class KVCache:
    """Keys and values in `rows` numbered rows. Its user decides which token has which row."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.layers: list[tuple[Tensor, Tensor]] = []

    def next_layer(self, forward: "ForwardPass", key: Tensor, value: Tensor) -> CacheWrite:
        """Where the new keys and values of the pass's next layer go."""
        if forward.attention_calls == len(self.layers):
            keys, values = (forward.kernels.new_cache(value, len(new), self.rows, new.shape[2]) for new in (key, value))
            self.layers.append((keys, values))
        return CacheWrite(*self.layers[forward.attention_calls], forward.rows)

    @torch.inference_mode()
    def grow(self, rows: int, keep: int, kernels: Kernels) -> None:
        """Enlarge it, a layer at a time. The first `keep` rows keep their contents."""
        self.rows = rows
        for index, layer in enumerate(self.layers):
            keys, values = (kernels.new_cache(old, len(old), rows, old.shape[2]) for old in layer)
            for new, old in zip((keys, values), layer, strict=True):
                new[:, :keep] = old[:, :keep]
            self.layers[index] = keys, values

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)


@dataclass
class ForwardPass:
    """What the attention of each layer needs to know about the pass that is running."""

    kernels: Kernels
    spans: KeySpans
    rows: Tensor
    cache: KVCache | None
    all_rows: Callable[[Tensor], Tensor] | None = None  # where other ranks have the other tokens' keys and values
    copies: Tensor | None = None  # [2, count]: cache rows, and the rows that they are copied from
    attention_calls: int = 0


@dataclass(frozen=True)
class SpanMask:
    """What the model gets in place of an attention mask."""

    forward: ForwardPass
    spans: KeySpans


_current: ContextVar[ForwardPass] = ContextVar("forward_pass")


@contextmanager
def attending(forward: ForwardPass) -> Iterator[None]:
    """Make this the pass that the model's masks are built for."""
    token = _current.set(forward)
    try:
        yield
    finally:
        _current.reset(token)


def promised_reach() -> int:
    """Above every position of a pass whose positions must not be looked at. Otherwise 0."""
    return forward.spans.reach if (forward := _current.get(None)) else 0


def _make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> SpanMask | None:
    if local_size == 0:  # Qwen2-MoE asks for this when it has no window, and gives it to no layer
        return None
    forward = _current.get()
    # The probe would make a resident step wait for the device, and the passes before it have made it already.
    if options.get("use_vmap") or not (forward.spans.resident or _is_causal(mask_function, local_size, forward.rows)):
        raise Unsupported("its attention is neither causal nor a sliding window")
    return SpanMask(forward, forward.spans.within(local_size) if local_size else forward.spans)


def _is_causal(mask_function: Callable[..., Tensor], window: int | None, rows: Tensor) -> bool:
    reach = window or 2**20
    index = rows.new_tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach])
    distance = index[:, None] - index
    expected = (distance >= 0) & (distance < window) if window else distance >= 0
    return torch.equal(mask_function(index[0], index[0], index[:, None], index), expected)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SpanMask,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, SpanMask):
        raise Unsupported("it builds its own attention mask")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in HARMLESS_TENSORS:
            raise Unsupported(f"its attention takes an extra input, `{name}`")
    forward = attention_mask.forward
    query, key, value = _attention_inputs(forward, query, key, value[0])
    forward.attention_calls += 1
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if forward.all_rows:
            key, value = forward.all_rows(key), forward.all_rows(value)
        return forward.kernels.attention(query, key, value, attention_mask.spans, scale, softcap or 0.0)[None]

    if forward.all_rows and torch.is_grad_enabled():  # gather again for the backward pass, rather than keep them all
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=False), None
    return attend(query, key, value), None


def _attention_inputs(forward: ForwardPass, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, and every key and value that the layer has once the new ones are in the cache."""
    if fuses(forward.kernels) and (pending := pending_rotation(query, key)):
        queries, keys, cos, sin = pending
        cache = None if forward.cache is None else forward.cache.next_layer(forward, keys.x, value)
        query, key, value = forward.kernels.attention_inputs(queries, keys, value, cos, sin, cache)
    else:
        query, key = query[0], key[0]
        if forward.cache is not None:
            cache = forward.cache.next_layer(forward, key, value)
            key = cache.keys.index_copy_(1, cache.rows, key.to(cache.keys.dtype))
            value = cache.values.index_copy_(1, cache.rows, value)
    if forward.copies is not None:  # after the write, because a row may be new in this very pass
        targets, sources = forward.copies
        for cached in (key, value):
            cached.index_copy_(1, targets, cached.index_select(1, sources))
    return query, key, value


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
