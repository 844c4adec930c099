"""Log-probabilities over the vocabulary. The generator's sampler calls the same code."""

import math
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, compiled, inlined, share
from tandem.kernels.cpu.simd import LANES, Pointer, Vec, lane_max, lane_sum, maximum, splat
from tandem.kernels.cpu.vectors import exp, read, tanh, write
from tandem.kernels.interface import LogitTransform

BLOCK = 16 * LANES  # terms summed in float32 before they join a float64 total


def token_logprobs(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row. It overwrites the logits."""
    if tokens.shape != logits.shape[:1] or tokens.min() < 0 or tokens.max() >= logits.shape[1]:
        raise ValueError(f"need one token below {logits.shape[1]} for each of {len(logits)} rows")
    return _TokenLogprobs.apply(logits.contiguous(), tokens.contiguous(), transform, temperature)


class _TokenLogprobs(torch.autograd.Function):
    """Works in place: the logits become their scores, and then their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
        logprobs = logits.new_empty(len(logits))
        peaks_and_totals = logits.new_empty(len(logits), 2)
        ctx.settings = *logits.shape, transform.scale, transform.softcap, temperature
        _forward(logits, tokens, logprobs, peaks_and_totals, *ctx.settings)
        ctx.save_for_backward(logits, tokens, peaks_and_totals)
        return logprobs

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        scores, tokens, peaks_and_totals = ctx.saved_tensors
        _backward(scores, tokens, d_logprobs.contiguous(), peaks_and_totals, *ctx.settings)
        torch.autograd.graph.increment_version(scores)  # so that a second backward pass is an error
        return scores, None, None, None


@compiled
def to_scores(row: Pointer, size: int, scale: float, softcap: float, temperature: float) -> tuple[float, float]:
    """Turn logits into scores in place. Returns their peak, and the sum of `exp(score - peak)`."""
    for at in range(0, size, LANES):
        scores = read(row + at, size - at) * scale
        write(row + at, size - at, (tanh(scores / softcap) * softcap if softcap else scores) / temperature)
    peaks = splat(-math.inf)
    for at in range(0, size, LANES):
        peaks = maximum(peaks, read(row + at, size - at, -math.inf))
    peak = lane_max(peaks)
    total = 0.0
    for block in range(0, size, BLOCK):
        sums = splat(0.0)
        for at in range(block, min(size, block + BLOCK), LANES):
            sums += weights_at(row, at, size, peak)
        total += lane_sum(sums)
    return peak, total


@inlined
def weights_at(scores: Pointer, at: int, size: int, peak: float) -> Vec:
    """Compute `exp(score - peak)` for one vector of a row, with zeros past its end."""
    return exp(read(scores + at, size - at, -math.inf) - peak)


@inlined
def logprob(score: float, peak: float, total: float) -> float:
    """Turn a score into a log-probability, given the peak and the total of its row."""
    return score - (peak + math.log(total))


@Kernel
def _forward(
    thread: Thread, logits: Floats, tokens: Integers, logprobs: Floats, peaks_and_totals: Floats,
    rows: int, size: int, scale: float, softcap: float, temperature: float,
) -> None:  # fmt: skip
    start, stop = share(rows, 1, thread)
    for index in range(start, stop):
        row = logits + index * size
        peak, total = to_scores(row, size, scale, softcap, temperature)
        logprobs[index] = logprob(row[tokens[index]], peak, total)
        peaks_and_totals[2 * index] = peak
        peaks_and_totals[2 * index + 1] = total


@Kernel
def _backward(
    thread: Thread, scores: Floats, tokens: Integers, d_logprobs: Floats, peaks_and_totals: Floats,
    rows: int, size: int, scale: float, softcap: float, temperature: float,
) -> None:  # fmt: skip
    start, stop = share(rows, 1, thread)
    to_tanh = temperature / softcap if softcap else 0.0
    for index in range(start, stop):
        row = scores + index * size
        incoming = d_logprobs[index] * scale / temperature
        peak = peaks_and_totals[2 * index]
        total = peaks_and_totals[2 * index + 1]
        chosen = row[tokens[index]] * to_tanh
        for at in range(0, size, LANES):
            capped = read(row + at, size - at) * to_tanh
            write(row + at, size - at, weights_at(row, at, size, peak) * (-incoming / total) * (1.0 - capped * capped))
        row[tokens[index]] += incoming * (1.0 - chosen * chosen)
