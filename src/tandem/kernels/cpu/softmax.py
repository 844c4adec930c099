"""Log-probabilities over the vocabulary. The generator's sampler calls the same code."""

import math
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, compiled, inlined, share
from tandem.kernels.cpu.simd import LANES, Pointer, Vec, fma, lane_max, lane_sum, maximum, splat
from tandem.kernels.cpu.vectors import exp, read, tanh, write
from tandem.kernels.interface import LogitTransform

BLOCK = 16 * LANES  # terms summed in float32 before they join a float64 total
LOWEST_SCORE = -100.0  # from the peak; the weight there is 0, and 0 times minus infinity would not be a number


def token_logprobs(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row. It overwrites the logits."""
    return _TokenScores.apply(logits.contiguous(), tokens.contiguous(), transform, temperature, 1)[:, 0]


def token_scores(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row, beside the row's entropy. It overwrites the logits."""
    return _TokenScores.apply(logits.contiguous(), tokens.contiguous(), transform, temperature, 2)


class _TokenScores(torch.autograd.Function):
    """Gives a column of log-probabilities and, if two `columns` are asked for, one of entropies.

    It works in place: the logits become their scores, and then their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float, columns: int
    ) -> Tensor:
        if tokens.shape != logits.shape[:1] or tokens.min() < 0 or tokens.max() >= logits.shape[1]:
            raise ValueError(f"need one token below {logits.shape[1]} for each of {len(logits)} rows")
        results = logits.new_empty(len(logits), columns)
        peaks_and_totals = logits.new_empty(len(logits), 2)
        ctx.settings = *logits.shape, columns, transform.scale, transform.softcap, temperature
        _forward(logits, tokens, results, peaks_and_totals, *ctx.settings)
        ctx.save_for_backward(logits, tokens, peaks_and_totals)
        return results

    @staticmethod
    def backward(ctx: Any, d_results: Tensor) -> tuple[Tensor | None, ...]:
        scores, tokens, peaks_and_totals = ctx.saved_tensors
        _backward(scores, tokens, d_results.contiguous(), peaks_and_totals, *ctx.settings)
        torch.autograd.graph.increment_version(scores)  # so that a second backward pass is an error
        return scores, None, None, None, None


@compiled
def to_scores(row: Pointer, size: int, scale: float, softcap: float, temperature: float) -> tuple[float, float]:
    """Turn logits into scores in place. Returns their peak, and the sum of `exp(score - peak)`."""
    for at in range(0, size, LANES):
        scores = read(row + at, size - at) * scale
        write(row + at, size - at, (tanh(scores / softcap) * softcap if softcap else scores) / temperature)
    peak = peak_of(row, size)
    total = 0.0
    for block in range(0, size, BLOCK):
        sums = splat(0.0)
        for at in range(block, min(size, block + BLOCK), LANES):
            sums += weights_at(row, at, size, peak)
        total += lane_sum(sums)
    return peak, total


@inlined
def peak_of(scores: Pointer, size: int) -> float:
    """Find the highest score of a row."""
    peaks = splat(-math.inf)
    for at in range(0, size, LANES):
        peaks = maximum(peaks, read(scores + at, size - at, -math.inf))
    return lane_max(peaks)


@inlined
def below_peak(scores: Pointer, at: int, size: int, peak: float) -> Vec:
    """Compute `score - peak` for one vector of a row, kept finite."""
    return maximum(read(scores + at, size - at) - peak, LOWEST_SCORE)


@compiled
def _mean_below_peak(scores: Pointer, size: int, peak: float, total: float) -> float:
    """The expected value of `score - peak`. The entropy is `log(total)` minus this."""
    weighted = 0.0
    for block in range(0, size, BLOCK):
        sums = splat(0.0)
        for at in range(block, min(size, block + BLOCK), LANES):
            sums = fma(weights_at(scores, at, size, peak), below_peak(scores, at, size, peak), sums)
        weighted += lane_sum(sums)
    return weighted / total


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
    thread: Thread, logits: Floats, tokens: Integers, results: Floats, peaks_and_totals: Floats,
    rows: int, size: int, columns: int, scale: float, softcap: float, temperature: float,
) -> None:  # fmt: skip
    start, stop = share(rows, 1, thread)
    for index in range(start, stop):
        row = logits + index * size
        peak, total = to_scores(row, size, scale, softcap, temperature)
        results[columns * index] = logprob(row[tokens[index]], peak, total)
        if columns > 1:
            results[columns * index + 1] = math.log(total) - _mean_below_peak(row, size, peak, total)
        peaks_and_totals[2 * index] = peak
        peaks_and_totals[2 * index + 1] = total


@Kernel
def _backward(
    thread: Thread, scores: Floats, tokens: Integers, d_results: Floats, peaks_and_totals: Floats,
    rows: int, size: int, columns: int, scale: float, softcap: float, temperature: float,
) -> None:  # fmt: skip
    start, stop = share(rows, 1, thread)
    to_tanh = temperature / softcap if softcap else 0.0
    for index in range(start, stop):
        row = scores + index * size
        incoming = d_results[columns * index] * scale / temperature
        d_entropy = d_results[columns * index + 1] * scale / temperature if columns > 1 else 0.0
        peak = peaks_and_totals[2 * index]
        total = peaks_and_totals[2 * index + 1]
        chosen = row[tokens[index]] * to_tanh
        mean = _mean_below_peak(row, size, peak, total) if d_entropy else 0.0
        for at in range(0, size, LANES):
            capped = read(row + at, size - at) * to_tanh
            slope = splat(-incoming / total)
            if d_entropy:
                slope -= (below_peak(row, at, size, peak) - mean) * (d_entropy / total)
            write(row + at, size - at, weights_at(row, at, size, peak) * slope * (1.0 - capped * capped))
        row[tokens[index]] += incoming * (1.0 - chosen * chosen)
