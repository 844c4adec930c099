"""Chooses tokens by inverting the cumulative distribution. The filters are thresholds, found without a sort."""

import math

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Integers, Kernel, Thread, compiled, share
from tandem.kernels.cpu.memory import workspace
from tandem.kernels.cpu.simd import LANES, Pointer, fma, lane_sum, splat, where_less
from tandem.kernels.cpu.softmax import BLOCK, below_peak, logprob, peak_of, to_scores, weights_at
from tandem.kernels.cpu.vectors import copy, read, write
from tandem.kernels.interface import Draws, LogitTransform, Penalties

SMALLEST_WEIGHT = 2.0**-126
BISECTIONS = 34  # enough to tell any two float32 weights apart
NO_PENALTIES = Penalties(torch.ones(1, dtype=torch.float32), torch.zeros(1, 0, dtype=torch.int64))


def sample(logits: Tensor, transform: LogitTransform, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a token for each row. Returns the tokens, their log-probabilities and the entropies."""
    rows, size = logits.shape
    penalties = draws.penalties or NO_PENALTIES
    by_row = (draws.uniform, draws.temperature, draws.top_p, draws.top_k, draws.min_p, penalties.factor)
    settings = [setting.expand(rows).contiguous() for setting in by_row]
    seen = penalties.tokens.expand(rows, -1).contiguous()
    results = torch.empty(rows, dtype=torch.int64), logits.new_empty(rows), logits.new_empty(rows)
    sizes = rows, size, seen.shape[1]
    options = transform.scale, transform.softcap, transform.never_drawn
    _sample(logits.contiguous(), *settings, seen, *results, workspace(size), *sizes, *options)
    return results


@Kernel
def _sample(
    thread: Thread,
    logits: Floats, uniform: Floats, temperature: Floats, top_p: Floats, top_k: Integers, min_p: Floats,
    penalty: Floats, seen: Integers,
    tokens: Integers, logprobs: Floats, entropies: Floats, space: Floats,
    rows: int, size: int, seen_count: int, scale: float, softcap: float, never_drawn: int,
) -> None:  # fmt: skip
    weights = space + thread[0] * size
    start, stop = share(rows, 1, thread)
    for index in range(start, stop):
        row = logits + index * size
        greedy = temperature[index] == 0
        peak, total = to_scores(row, size, scale, softcap, 1.0 if greedy else temperature[index])
        surprise = splat(0.0)
        for at in range(0, size, LANES):
            values = weights_at(row, at, size, peak)
            write(weights + at, size - at, values)
            surprise = fma(values, below_peak(row, at, size, peak), surprise)
        entropies[index] = math.log(total) - lane_sum(surprise) / total
        if penalty[index] != 1 or never_drawn >= 0:
            _penalized_weights(row, weights, size, penalty[index], seen, index * seen_count, seen_count, never_drawn)

        lowest = 1.0 if greedy else SMALLEST_WEIGHT  # the likeliest token has a weight of exactly 1
        if not greedy and 0 < top_k[index] < size:
            lowest = _highest_threshold(weights, size, lowest, float(top_k[index]), True)
        if not greedy and top_p[index] < 1:
            mass = top_p[index] * _measure(weights, size, lowest, False)
            lowest = _highest_threshold(weights, size, lowest, mass, False)
        lowest = max(lowest, min_p[index])
        target = 0.0 if greedy else uniform[index] * _measure(weights, size, lowest, False)
        tokens[index] = _invert(weights, size, lowest, target)
        logprobs[index] = logprob(row[tokens[index]], peak, total)


@compiled
def _penalized_weights(
    scores: Pointer, weights: Pointer, size: int, penalty: float, seen: Integers, first: int, count: int,
    never_drawn: int,
) -> None:  # fmt: skip
    """The scores stay as they are, for the log-probability. A penalty does the same before and after a temperature."""
    copy(scores, size, weights, size, 1, size)
    for place in range(first, first + count):
        token = seen[place]
        if 0 <= token < size:
            weights[token] = scores[token] * penalty if scores[token] < 0 else scores[token] / penalty
    if never_drawn >= 0:
        weights[never_drawn] = -math.inf
    peak = peak_of(weights, size)
    for at in range(0, size, LANES):
        write(weights + at, size - at, weights_at(weights, at, size, peak))


@compiled
def _measure(weights: Pointer, size: int, lowest: float, by_count: bool) -> float:
    """The number or the sum of the weights that reach `lowest`."""
    total = 0.0
    for block in range(0, size, BLOCK):
        sums = splat(0.0)
        for at in range(block, min(size, block + BLOCK), LANES):
            values = read(weights + at, size - at)
            sums += where_less(values, lowest, 0.0, splat(1.0) if by_count else values)
        total += lane_sum(sums)
    return total


@compiled
def _highest_threshold(weights: Pointer, size: int, lowest: float, needed: float, by_count: bool) -> float:
    too_high = 2.0
    for _ in range(BISECTIONS):
        middle = math.sqrt(lowest * too_high)
        if _measure(weights, size, middle, by_count) >= needed:
            lowest = middle
        else:
            too_high = middle
    return lowest


@compiled
def _invert(weights: Pointer, size: int, lowest: float, target: float) -> int:
    """The first kept token at which the running sum passes `target`."""
    for block in range(0, size, BLOCK):
        count = min(BLOCK, size - block)
        mass = _measure(weights + block, count, lowest, False)
        if target < mass:
            last_kept = block
            for token in range(block, block + count):
                if _measure(weights + token, 1, lowest, True):
                    last_kept = token
                    target = target - weights[token]
                    if target < 0:
                        break
            return last_kept
        target -= mass
    return 0  # the logits are not numbers, and neither is the log-probability that reports it
