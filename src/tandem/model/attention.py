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
from tandem.kernels import Kernels, KeySpans

IMPLEMENTATION = "tandem"
HARMLESS_TENSORS = {"position_ids", "cache_position"}


class KVCache:
    """Keys and values in `rows` numbered rows. Its user decides which token has which row."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.layers: list[tuple[Tensor, Tensor]] = []

    def store(self, forward: "ForwardPass", key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write the next layer's new keys and values, and return all that the layer has."""
        if forward.attention_calls == len(self.layers):
            keys, values = (forward.kernels.new_cache(value, len(new), self.rows, new.shape[2]) for new in (key, value))
            self.layers.append((keys, values))
        keys, values = self.layers[forward.attention_calls]
        for cached, new in ((keys, key.to(keys.dtype)), (values, value)):
            cached.index_copy_(1, forward.rows, new)
            if forward.copies is not None:  # after the write, because a row may be new in this very pass
                targets, sources = forward.copies
                cached.index_copy_(1, targets, cached.index_select(1, sources))
        return keys, values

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


def _make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> SpanMask:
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
    forward, key, value = attention_mask.forward, key[0], value[0]
    if forward.cache is not None:
        key, value = forward.cache.store(forward, key, value)
    forward.attention_calls += 1
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if forward.all_rows:
            key, value = forward.all_rows(key), forward.all_rows(value)
        return forward.kernels.attention(query, key, value, attention_mask.spans, scale, softcap or 0.0)[None]

    if forward.all_rows and torch.is_grad_enabled():  # gather again for the backward pass, rather than keep them all
        return checkpoint(attend, query[0], key, value, use_reentrant=False, preserve_rng_state=False), None
    return attend(query[0], key, value), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
