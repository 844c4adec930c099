"""Tandem's attention, plugged into `transformers`.

The model builds its masks as usual. What comes out is a `SpanMask`, which the model hands to each layer's attention.
That is how a layer's sliding window is known, even where only the mask says so.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from tandem.errors import Unsupported
from tandem.kernels import CacheWrite, KeySpans, fuses
from tandem.model.arithmetic import not_intercepted
from tandem.model.deferred import pending_rotation
from tandem.model.forward_pass import ForwardPass, current_pass

IMPLEMENTATION = "tandem"
CACHED = "tandem_cached"  # the attribute in which keys carry their values, and the cache that both went into
HARMLESS_TENSORS = {"position_ids", "cache_position"}


@dataclass(frozen=True)
class SpanMask:
    """What the model gets in place of an attention mask."""

    forward: ForwardPass
    spans: KeySpans

    def __getitem__(self, index: tuple[slice, ...]) -> "SpanMask":
        """Gemma 4 cuts its masks to the tokens whose logits are wanted, which here are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unsupported("it takes a part of its attention mask")
        return self


@not_intercepted()
def _make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> SpanMask | None:
    if local_size == 0:  # Qwen2-MoE asks for this when it has no window, and gives it to no layer
        return None
    forward = current_pass.get()
    assert forward is not None
    # The probe would make a resident step wait for the device, and the passes before it have made it already.
    if options.get("use_vmap") or not (forward.spans.resident or _is_causal(mask_function, local_size, forward.rows)):
        raise Unsupported("its attention is neither causal nor a sliding window")
    spans = forward.spans.within(local_size) if local_size else forward.spans
    ahead = forward.ahead.get("sliding_attention" if local_size else "full_attention")
    return SpanMask(forward, spans if ahead is None else spans.looking_ahead(ahead))


def _is_causal(mask_function: Callable[..., Tensor], window: int | None, rows: Tensor) -> bool:
    edge = window or 2**20
    index = rows.new_tensor([0, 1, edge - 1, edge, edge + 1, 2 * edge])
    distance = index[:, None] - index
    expected = (distance >= 0) & (distance < window) if window else distance >= 0
    return torch.equal(mask_function(index[0], index[0], index[:, None], index), expected)


@not_intercepted()
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SpanMask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, SpanMask):
        raise Unsupported("it builds its own attention mask")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in HARMLESS_TENSORS:
            raise Unsupported(f"its attention takes an extra input, `{name}`")
    forward = attention_mask.forward
    query, key, value = _attention_inputs(forward, module, query, key, value)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if forward.all_rows:
            key, value = forward.all_rows(key), forward.all_rows(value)
        return forward.kernels.attention(query, key, value, attention_mask.spans, scale, softcap or 0.0, s_aux)[None]

    if forward.all_rows and torch.is_grad_enabled():  # gather again for the backward pass, rather than keep them all
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=False), None
    return attend(query, key, value), None


def _attention_inputs(
    forward: ForwardPass, module: nn.Module, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, and every key and value that the layer has once the new ones are in the cache."""
    layer = forward.layer(getattr(module, "layer_idx", None))
    earlier_value, *cached = vars(key).get(CACHED, [None])
    if earlier_value is value:  # this layer shares the keys and values of an earlier one
        return query[0], cached[0], cached[1]
    given_key, given_value, value = key, value, value[0]

    def room_for(key: Tensor) -> CacheWrite | None:
        if forward.cache is None:
            return None
        keys, values = forward.cache.keys_and_values(layer, key, value)
        return CacheWrite(keys, values, forward.rows)

    if fuses(forward.kernels) and (pending := pending_rotation(query, key)):
        queries, keys, cos, sin = pending
        query, key, value = forward.kernels.attention_inputs(queries, keys, value, cos, sin, room_for(keys.x))
    else:
        query, key = query[0], key[0]
        if cache := room_for(key):
            key = cache.keys.index_copy_(1, cache.rows, key.to(cache.keys.dtype))
            value = cache.values.index_copy_(1, cache.rows, value)
            vars(given_key)[CACHED] = given_value, key, value
    if forward.copies is not None:  # after the write, because a row may be new in this very pass
        targets, sources = forward.copies
        for part in (key, value):
            part.index_copy_(1, targets, part.index_select(1, sources))
    return query, key, value


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
