"""Draws a token for each row from its own uniform number, in a program of its own and without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.common import Scalar, aligned, launch
from tandem.kernels.gpu.softmax import peak_of, row_settings, row_statistics, scores_at
from tandem.kernels.interface import Draws, LogitTransform
from tandem.kernels.stock import penalized, without_token

# Thresholds are held as the bits of a float32, which for positive numbers rise with the number.
SMALLEST_BITS = tl.constexpr(0x00800000)
ONE_BITS = tl.constexpr(0x3F800000)


def sample(logits: Tensor, transform: LogitTransform, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a token for each row. Returns the tokens, their log-probabilities and the entropies."""
    logits = aligned(logits)
    uniform, temperature, *filters = (
        setting.to(logits.device).expand(len(logits)).contiguous()
        for setting in (draws.uniform, draws.temperature, draws.top_p, draws.top_k, draws.min_p)
    )

    def draw(logits: Tensor, pending: LogitTransform) -> Tensor:
        if pending.softcap and transform.never_drawn >= 0:  # the cap would make -inf finite
            logits, pending = pending(logits.float()), LogitTransform()
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        settings = row_settings(logits, pending)
        with without_token(logits, transform.never_drawn):
            launch(_draw, (len(logits),), logits, uniform, temperature, *filters, tokens, **settings)
        return tokens

    tokens = draw(logits, transform)
    if draws.penalties:  # a row without a penalty keeps the first draw, so its rounding never depends on the others
        second = draw(aligned(penalized(transform(logits.float()), draws.penalties)), LogitTransform())
        tokens = tokens.where(draws.penalties.factor.to(logits.device) == 1, second)
    logprobs, entropy, _ = row_statistics(logits, tokens, temperature.masked_fill(temperature == 0, 1.0), transform)
    return tokens, logprobs, entropy


@triton.jit
def _kept(
    row: tl.tensor, at: Scalar, temperature: Scalar, peak: Scalar, threshold: Scalar,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block's weights, of which the likeliest token's is 1, with zeros for those below the threshold."""
    weights = tl.exp(scores_at(row, at + tl.arange(0, BLOCK), temperature, SIZE, SCALE, SOFTCAP) - peak)
    return tl.where(weights >= threshold.to(tl.float32, bitcast=True), weights, 0.0)


@triton.jit
def _mass(
    row: tl.tensor, temperature: Scalar, peak: Scalar, threshold: Scalar,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of the kept weights."""
    totals = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, SIZE, BLOCK):
        totals += _kept(row, at, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK)
    return tl.sum(totals, 0)


@triton.jit
def _raised(
    row: tl.tensor, temperature: Scalar, peak: Scalar, threshold: Scalar, needed: Scalar, COUNT: tl.constexpr,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest threshold at which the sum of the kept weights, or with COUNT their number, is still `needed`.

    Each pass over the row tries three thresholds, and so leaves a quarter of the range.
    """
    too_high = tl.full((), ONE_BITS + 1, tl.int32)
    while too_high - threshold > 1:
        step = (too_high - threshold + 3) // 4
        low = tl.zeros((BLOCK,), tl.float32)
        middle = tl.zeros((BLOCK,), tl.float32)
        high = tl.zeros((BLOCK,), tl.float32)
        for at in range(0, SIZE, BLOCK):
            weights = _kept(row, at, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK)
            bits = weights.to(tl.int32, bitcast=True)
            measures = 1.0 if COUNT else weights
            low += tl.where(bits >= threshold + step, measures, 0.0)
            middle += tl.where(bits >= threshold + 2 * step, measures, 0.0)
            high += tl.where(bits >= threshold + 3 * step, measures, 0.0)
        steps = (tl.sum(low, 0) >= needed).to(tl.int32)
        steps += (tl.sum(middle, 0) >= needed).to(tl.int32)
        steps += (tl.sum(high, 0) >= needed).to(tl.int32)
        threshold += steps * step
        too_high = tl.minimum(too_high, threshold + step)
    return threshold


@triton.jit(do_not_specialize_on_alignment=["uniforms", "temperatures", "top_ps", "top_ks", "min_ps"])
def _draw(
    logits: tl.tensor, uniforms: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor, top_ks: tl.tensor,
    min_ps: tl.tensor, tokens: tl.tensor,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * SIZE
    top_p = tl.load(top_ps + index)
    top_k = tl.load(top_ks + index)
    greedy = tl.load(temperatures + index) == 0
    temperature = tl.where(greedy, 1.0, tl.load(temperatures + index))
    peak = peak_of(row, temperature, SIZE, SCALE, SOFTCAP, BLOCK)

    threshold = tl.where(greedy, ONE_BITS, SMALLEST_BITS)
    if (top_k > 0) & (top_k < SIZE):
        threshold = _raised(row, temperature, peak, threshold, top_k.to(tl.float32), True, SIZE, SCALE, SOFTCAP, BLOCK)
    mass = _mass(row, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK)
    if top_p < 1:
        threshold = _raised(row, temperature, peak, threshold, top_p * mass, False, SIZE, SCALE, SOFTCAP, BLOCK)
        mass = _mass(row, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK)
    min_p = tl.load(min_ps + index).to(tl.int32, bitcast=True)
    if min_p > threshold:
        threshold = min_p
        mass = _mass(row, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK)
    target = tl.where(greedy, 0.0, tl.load(uniforms + index) * mass)

    # The last kept token whose share begins at or before the target: first its block, then its place there.
    # Whatever the rounding, or the logits, that is a token of the vocabulary.
    passed = tl.zeros((), tl.float32)
    before = tl.zeros((), tl.float32)
    start = tl.zeros((), tl.int32)
    for at in range(0, SIZE, BLOCK):
        share = tl.sum(_kept(row, at, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK), 0)
        reached = (share > 0) & (passed <= target)
        before = tl.where(reached, passed, before)
        start = tl.where(reached, at, start)
        passed += share
    kept = _kept(row, start, temperature, peak, threshold, SIZE, SCALE, SOFTCAP, BLOCK)
    begun = (kept > 0) & (before + (tl.cumsum(kept, 0) - kept) <= target)
    tl.store(tokens + index, start + tl.max(tl.where(begun, tl.arange(0, BLOCK), 0), 0))
