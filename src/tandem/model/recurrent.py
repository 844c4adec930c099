"""Recurrent layers: short convolutions, the gated delta rule and Mamba-2, over the segments of a packed batch.

The models of `transformers` reach all three through functions with the same names. A layer runs its own `forward`,
with those functions replaced by the ones below, so Tandem holds every state.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tandem.kernels import STATE_TILE, Recurrence
from tandem.kernels.segments import Segments
from tandem.model.arithmetic import not_intercepted
from tandem.model.forward_pass import ForwardPass, current_pass
from tandem.model.patching import global_used_by, with_globals

CONVOLUTION = "causal_conv1d_forward"
DELTA_RULE = "torch_chunk_gated_delta_rule"
MAMBA2 = "mamba2_scan_forward"
L2_EPSILON = 1e-6


def recurrent_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Find each recurrent layer, with a copy of its class's `forward` that runs on the current pass's segments."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for layer in filter(is_recurrent, model.modules()):
        delta_rule = functools.partial(_delta_rule, getattr(layer, "layer_idx", None))
        replaced = {CONVOLUTION: _convolution, DELTA_RULE: delta_rule, MAMBA2: _mamba2}
        forwards[layer] = with_globals(type(layer).forward, replaced)
    return forwards


def is_recurrent(module: nn.Module) -> bool:
    """Whether this is a layer that carries a state from token to token."""
    return any(global_used_by(type(module).forward, name) for name in (CONVOLUTION, DELTA_RULE, MAMBA2))


def state_size(layer: Any) -> int:
    """Count the float32 numbers that a recurrent layer keeps for each sequence. It needs no weights."""
    convolutions = [child.weight for child in layer.modules() if isinstance(child, nn.Conv1d)]
    size = sum(len(weight) * (weight.shape[2] - 1) for weight in convolutions)
    if global_used_by(type(layer).forward, DELTA_RULE):
        size += layer.num_v_heads * layer.head_k_dim * layer.head_v_dim
    if global_used_by(type(layer).forward, MAMBA2):
        size += layer.num_heads * layer.ssm_state_size * layer.head_dim
    return size


def _convolution(conv: Any, x: Tensor, _cache: None, layer_idx: int, activation: str | None = None, **_: Any) -> Tensor:
    """Inputs and results are [1, channels, tokens]. The state is a sequence's latest inputs."""
    with not_intercepted():
        forward, segments = _pass_and_segments()
        channels, _, width = conv.weight.shape
        table, taps, latest = segments.taps(width)
        states = _states(forward, layer_idx, width - 1, channels)
        inputs = torch.cat([x.squeeze(0).T, states.index_select(0, table[:, 2]).flatten(0, 1).to(x.dtype)])
        if forward.cache:
            states.index_copy_(
                0, table[:, 3], inputs.index_select(0, latest.flatten()).view(-1, width - 1, channels).float()
            )
        y = forward.kernels.causal_conv(inputs, taps, conv.weight.squeeze(1).T.contiguous())
    y = y if conv.bias is None else y + conv.bias
    return (ACT2FN[activation](y) if activation else y).T[None]


@not_intercepted()
def _delta_rule(
    layer_idx: int | None, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Inputs are [1, tokens, heads, size], or without the last axis."""
    size = key.shape[-1]
    kernels = _pass_and_segments()[0].kernels

    def scaled(x: Tensor, factor: float) -> Tensor:
        if not options.get("use_qk_l2norm_in_kernel"):
            return x * factor
        weight = torch.full((size,), factor * size**-0.5, device=x.device)  # which makes an RMS norm an L2 norm
        return kernels.norm(x, weight, None, L2_EPSILON / size, False)

    parts = scaled(query, size**-0.5), scaled(key, 1.0), value, g, beta
    return _linear_attention(layer_idx, Recurrence(*(part.squeeze(0) for part in parts)), delta=True)[None], None


def _mamba2(layer: Any, x: Tensor, keys: Tensor, queries: Tensor, dt: Tensor, _cache: None, **_: Any) -> Tensor:
    """Inputs and results are [1, tokens, width]. Mamba-2 calls its keys B, and its queries C."""
    dt = F.softplus(dt.squeeze(0).float() + layer.dt_bias).clamp(*layer.time_step_limit)
    x = x.squeeze(0).unflatten(1, (layer.num_heads, -1))
    queries, keys = (part.squeeze(0).unflatten(1, (layer.n_groups, -1)) for part in (queries, keys))
    inputs = Recurrence(queries, keys, x, dt * -layer.A_log.float().exp(), dt)
    return (_linear_attention(layer.layer_idx, inputs, delta=False) + x * layer.D[:, None]).flatten(1)[None]


@not_intercepted()
def _linear_attention(layer_idx: int | None, inputs: Recurrence, *, delta: bool) -> Tensor:
    forward, segments = _pass_and_segments()
    query, key, value = (F.pad(x, (0, gap)) if (gap := -x.shape[2] % STATE_TILE) else x for x in inputs[:3])
    states = _states(forward, layer_idx, value.shape[1], key.shape[2], value.shape[2])
    output = forward.kernels.linear_attention(Recurrence(query, key, value, *inputs[3:]), segments, states, delta)
    return output if value is inputs.value else output[..., : inputs.value.shape[2]]


def _pass_and_segments() -> tuple[ForwardPass, Segments]:
    forward = current_pass.get()
    assert forward is not None and forward.segments is not None
    return forward, forward.segments


def _states(forward: ForwardPass, layer_idx: int | None, *shape: int) -> Tensor:
    """Return a layer's slots. In training they last for one pass, and hold the prompts' last states."""
    layer = forward.layer(layer_idx)
    if forward.cache:
        return forward.cache.states(layer, shape, forward.rows.device)
    return forward.rows.new_zeros(_pass_and_segments()[1].slots, *shape, dtype=torch.float32)
