"""PyTorch's own operations: the fallback, and the reference that exact kernels are tested against."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tandem.kernels.chunked import linear_attention as linear_attention
from tandem.kernels.compact import operand
from tandem.kernels.interface import (
    Activation,
    Draws,
    Elementwise,
    KeySpans,
    LogitTransform,
    Penalties,
    compute_type,
    differentiable,
)
from tandem.kernels.routes import Routes

EXACT = False
QUERY_BLOCK = 256  # bounds the attention mask, which would otherwise grow with the square of the packed length
LOWEST_LOGPROB = -1000.0  # its probability is 0, and 0 times minus infinity would not be a number


def embed(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """On CUDA the gradient of indexing sorts the repeats of a row and adds them in order, with no atomics."""
    rows = weight[ids]
    return rows if padding is None else rows.where(ids[..., None] != padding, rows.detach())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias`."""
    return F.linear(x, weight, bias)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """Apply RMS norm or, with `center`, layer norm."""
    if center:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    normed = F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
    return normed if bias is None else normed + bias


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Apply an activation function."""
    return F.silu(x) if kind == "silu" else F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def elementwise(x: Tensor, kind: Elementwise) -> Tensor:
    """Apply a function to each element."""
    return F.softplus(x) if kind == "softplus" else getattr(x, kind)()


def gated_linear(gate: Tensor, up: Tensor, kind: Activation, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the end of a gated MLP: `linear(activation(gate) * up)`."""
    return F.linear(activate(gate, kind) * up, weight, bias)


def expert_linear(x: Tensor, weight: Tensor, routes: Routes) -> Tensor:
    """Multiply each route's row of `x` by the matrix of its expert, in the compute type."""
    routes.check(x, weight)
    tokens, k = routes.choices.shape
    x = x.to(compute_type(x))
    if routes.resident:
        values = operand(weight, x.dtype)
        stack = values.to(x.dtype) if isinstance(values, Tensor) else values.decode(x.dtype)
        return _through_every_expert(x, stack, routes.choices)
    weight = weight.to(x.dtype)
    rows = x.expand(-1, k, -1)[routes.order // k, routes.order % k]
    if x.is_cuda and weight.shape[1] % 8 == weight.shape[2] % 8 == 0:  # it needs rows on 16-byte boundaries
        products = F.grouped_mm(rows, weight.mT, offs=routes.starts[1:].int())
    else:
        parts = rows.split(routes.starts.diff().tolist())
        products = torch.cat([F.linear(part, matrix) for part, matrix in zip(parts, weight.unbind(), strict=True)])
    return torch.empty_like(products).index_copy(0, routes.order, products).unflatten(0, (tokens, k))


def _through_every_expert(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """Give every expert a row for every token, for on most GPUs PyTorch's grouped product makes the host wait.

    A decode step is short of memory bandwidth, not of arithmetic, and this too reads each expert once.
    """
    token = torch.arange(len(x), device=x.device)[:, None]
    if x.shape[1] == 1:
        rows = x[:, 0].expand(len(weight), -1, -1)
    else:
        rows = x.new_zeros(len(weight), len(x), x.shape[2]).index_put_((choices, token), x)
    return torch.bmm(rows, weight.mT)[choices, token]


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Weigh each token's rows, and add them from first to last. Each step rounds once, so this is exact as it is."""
    terms = rows * _at_least_float32(weights)[:, :, None]
    return functools.reduce(torch.add, terms.unbind(1)).to(rows.dtype)


def router_softmax(x: Tensor) -> Tensor:
    """Compute the softmax of each row of a matrix, in at least float32."""
    return _at_least_float32(x).softmax(1)


def _at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to queries or keys."""
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: KeySpans,
    scale: float,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from each query to the keys of its spans, through a mask."""

    def attend(queries: Tensor, key: Tensor, value: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        keys, values = key[:, rows], value[:, rows]
        if not softcap and sinks is None:
            batch = (queries[None], keys[None], values[None])
            return F.scaled_dot_product_attention(*batch, visible, scale=scale, enable_gqa=True)[0]
        keys, values = (tensor.repeat_interleave(len(query) // len(key), dim=0) for tensor in (keys, values))
        scores = LogitTransform(scale, softcap)(queries @ keys.mT).masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
        return scores.softmax(-1)[..., : len(rows)] @ values

    # On a GPU every block would keep its weights for the backward pass, which grow with the square of the length.
    recomputes = query.is_cuda and differentiable(query, key, value)
    run = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False) if recomputes else attend
    blocks = zip(query.split(QUERY_BLOCK, dim=1), spans.derived(_block_masks, query.device), strict=True)
    outputs = [run(queries, key, value, *mask) for queries, mask in blocks]
    return torch.cat(outputs, dim=1).transpose(0, 1).contiguous()  # as models expect


def _block_masks(spans: KeySpans, device: torch.device) -> list[list[Tensor]]:
    blocks = (_visible_rows(bounds) for bounds in spans.bounds.split(QUERY_BLOCK))
    return [[spans.cache_rows(rows).to(device), visible.to(device)] for rows, visible in blocks]


def _visible_rows(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The key rows that any of these queries sees, and which query sees which."""
    starts, stops, size = bounds[:, ::2], bounds[:, 1::2], int(bounds.max()) + 1
    open_spans = (starts.flatten().bincount(minlength=size) - stops.flatten().bincount(minlength=size)).cumsum(0)
    rows = open_spans.nonzero()[:, 0]
    return rows, ((starts[..., None] <= rows) & (rows < stops[..., None])).any(1)


def causal_conv(inputs: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
    """Weigh each token's inputs, channel by channel, and add them from the earliest on."""
    terms = (inputs[rows] * factors for rows, factors in zip(taps.unbind(1), weight, strict=True))
    return functools.reduce(torch.add, terms).to(inputs.dtype)


def token_logprobs(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row."""
    return _all_logprobs(logits, transform, temperature).gather(1, tokens[:, None])[:, 0]


def token_scores(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row, beside the row's entropy."""
    logprobs = _all_logprobs(logits, transform, temperature)
    entropy = -(logprobs.exp() * logprobs.clamp(min=LOWEST_LOGPROB)).sum(-1, keepdim=True)
    return torch.cat([logprobs.gather(1, tokens[:, None]), entropy], dim=1)


def _all_logprobs(logits: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    return (transform(_at_least_float32(logits)) / temperature).log_softmax(-1)


def sample(logits: Tensor, transform: LogitTransform, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a token for each row. Returns the tokens, their log-probabilities and the entropies."""
    uniform, temperature, top_p, top_k, min_p = (
        setting.to(logits.device)[:, None]
        for setting in (draws.uniform, draws.temperature, draws.top_p, draws.top_k, draws.min_p)
    )
    logits = transform(logits.float())
    divisor = temperature.where(temperature > 0, 1.0)
    logprobs = scores = (logits / divisor).log_softmax(-1)
    weights = logprobs.exp()
    entropy = torch.special.entr(weights).sum(-1)
    if draws.penalties or transform.never_drawn >= 0:
        logits = penalized(logits, draws.penalties) if draws.penalties else logits
        with without_token(logits, transform.never_drawn):
            scores = (logits / divisor).log_softmax(-1)
        weights = scores.exp()
    if draws.filtered:
        lowest = _lowest_kept(weights, top_p, top_k).maximum(min_p * weights.amax(-1, keepdim=True))
        weights = weights.where(weights >= lowest, 0.0)
    cumulative = weights.double().cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    tokens = drawn.where(temperature > 0, scores.argmax(-1, keepdim=True))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], entropy


def penalized(logits: Tensor, penalties: Penalties) -> Tensor:
    """Return a copy of transformed float32 logits, with the repetition penalties applied."""
    tokens = penalties.tokens.to(logits.device).clamp(max=logits.shape[1])
    factor = penalties.factor.to(logits.device)[:, None]
    padded = F.pad(logits, (0, 1))  # a column for the tokens that have an embedding but no logit
    seen = padded.gather(1, tokens)
    return padded.scatter_(1, tokens, torch.where(seen < 0, seen * factor, seen / factor))[:, :-1]


@contextmanager
def without_token(logits: Tensor, token: int) -> Iterator[None]:
    """Set one token's logits to -inf for the length of the block. A token of -1 stands for none."""
    if token < 0:
        yield
        return
    column = logits[:, token]
    kept = column.clone()
    column.fill_(-torch.inf)
    yield
    column.copy_(kept)


def _lowest_kept(weights: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    ranked, size = weights.sort(descending=True).values, weights.shape[1]
    by_count = ranked.gather(1, top_k.where(top_k > 0, size).clamp(max=size) - 1)
    cumulative = ranked.where(ranked >= by_count, 0.0).double().cumsum(-1)
    by_mass = ranked.gather(1, torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=size - 1))
    return by_mass.where(top_p < 1, by_count)


def new_cache(like: Tensor, *shape: int) -> Tensor:
    """Allocate a KV cache."""
    return like.new_empty(shape)


def new_gradient(weight: Tensor) -> Tensor:
    """Allocate a weight's gradient."""
    return torch.empty_like(weight)


def release_memory() -> None:
    """Hand the GPU's cached memory back to the driver."""
    torch.cuda.empty_cache()


def gradient_norm(gradients: Iterable[Tensor]) -> float:
    """Compute the 2-norm of all the gradients together."""
    return float(torch.nn.utils.get_total_norm(list(gradients)))


def adamw(parameter_groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    """Make PyTorch's fused AdamW."""
    return torch.optim.AdamW(parameter_groups, fused=True, **options)
