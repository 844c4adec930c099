"""Log-probabilities over the vocabulary, a block at a time. The sampler reports its own from the same kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gpu.common import Scalar, aligned, capped, launch, through_cap
from tandem.kernels.interface import LogitTransform

LARGEST_BLOCK = 8192
LOWEST_SCORE = tl.constexpr(-200.0)  # its weight is 0, and 0 times minus infinity would not be a number


def token_logprobs(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row. Its backward pass overwrites the logits."""
    return _TokenScores.apply(aligned(logits), tokens.contiguous(), transform, temperature, 1)[:, 0]


def token_scores(logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return the log-probability of one token in each row, beside the row's entropy."""
    return _TokenScores.apply(aligned(logits), tokens.contiguous(), transform, temperature, 2)


def row_settings(logits: Tensor, transform: LogitTransform) -> dict[str, Any]:
    """Choose the compile-time settings of a kernel that goes along rows of these logits."""
    size = logits.shape[1]
    block = min(LARGEST_BLOCK, triton.next_power_of_2(size))
    warps = max(1, block // 512)
    return {"SIZE": size, "SCALE": transform.scale, "SOFTCAP": transform.softcap, "BLOCK": block, "num_warps": warps}


def row_statistics(logits: Tensor, tokens: Tensor, temperatures: Tensor, transform: LogitTransform) -> Tensor:
    """[3, rows]: the token's log-probability, the entropy, and the log of the sum of `exp(score)`."""
    out = logits.new_empty(len(logits), 3, dtype=torch.float32)
    launch(_statistics, (len(logits),), logits, tokens, temperatures, out, **row_settings(logits, transform))
    return out.T


class _TokenScores(torch.autograd.Function):
    """Gives a column of log-probabilities and, if two `columns` are asked for, one of entropies.

    The gradient takes the place of the logits.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float, columns: int
    ) -> Tensor:
        if tokens.shape != logits.shape[:1]:
            raise ValueError(f"need one token for each of {len(logits)} rows")
        temperatures = logits.new_full(tokens.shape, temperature, dtype=torch.float32)
        statistics = row_statistics(logits, tokens, temperatures, transform).T
        ctx.save_for_backward(logits, tokens, temperatures, statistics)
        ctx.settings = row_settings(logits, transform) | {"COLUMNS": columns}
        return statistics[:, :columns].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, d_results: Tensor) -> tuple[Tensor | None, ...]:
        logits, *by_row = ctx.saved_tensors
        grid = (len(logits), triton.cdiv(logits.shape[1], ctx.settings["BLOCK"]))
        launch(_backward, grid, logits, *by_row, d_results.contiguous(), **ctx.settings)
        torch.autograd.graph.increment_version(logits)  # so that a second backward pass is an error
        return logits.detach(), None, None, None, None


@triton.jit
def scores_at(
    row: tl.tensor,
    token: tl.tensor,
    temperature: Scalar,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tl.tensor:
    """Load some tokens' logits, scaled, capped and divided by the temperature. Outside the row they are -inf."""
    inside = (token >= 0) & (token < SIZE)
    logits = tl.load(row + token, inside, 0.0).to(tl.float32)
    return tl.where(inside, capped(logits * SCALE, SOFTCAP) / temperature, -float("inf"))


@triton.jit
def peak_of(
    row: tl.tensor, temperature: Scalar,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Find the highest score of a row."""
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for at in range(0, SIZE, BLOCK):
        peaks = tl.maximum(peaks, scores_at(row, at + tl.arange(0, BLOCK), temperature, SIZE, SCALE, SOFTCAP))
    return tl.max(peaks, 0)


@triton.jit(do_not_specialize_on_alignment=["tokens", "temperatures"])
def _statistics(
    logits: tl.tensor, tokens: tl.tensor, temperatures: tl.tensor, out: tl.tensor,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * SIZE
    temperature = tl.load(temperatures + index)
    peak = peak_of(row, temperature, SIZE, SCALE, SOFTCAP, BLOCK)
    totals = tl.zeros((BLOCK,), tl.float32)
    surprises = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, SIZE, BLOCK):
        scores = scores_at(row, at + tl.arange(0, BLOCK), temperature, SIZE, SCALE, SOFTCAP) - peak
        weights = tl.exp(scores)
        totals += weights
        surprises -= weights * tl.maximum(scores, LOWEST_SCORE)
    total = tl.sum(totals, 0)
    chosen = scores_at(row, tl.load(tokens + index), temperature, SIZE, SCALE, SOFTCAP)
    tl.store(out + 3 * index, chosen - peak - tl.log(total))
    tl.store(out + 3 * index + 1, tl.log(total) + tl.sum(surprises, 0) / total)
    tl.store(out + 3 * index + 2, tl.log(total) + peak)


@triton.jit(do_not_specialize_on_alignment=["tokens", "d_results"])
def _backward(
    logits: tl.tensor, tokens: tl.tensor, temperatures: tl.tensor, statistics: tl.tensor, d_results: tl.tensor,
    SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = logits + index * SIZE
    temperature = tl.load(temperatures + index)
    scores = scores_at(row, token, temperature, SIZE, SCALE, SOFTCAP)
    logprobs = scores - tl.load(statistics + 3 * index + 2)
    d_scores = tl.where(token == tl.load(tokens + index), 1.0, 0.0) - tl.exp(logprobs)
    d_capped = d_scores * (tl.load(d_results + COLUMNS * index) * SCALE / temperature)
    if COLUMNS > 1:
        slope = tl.exp(logprobs) * (tl.maximum(logprobs, LOWEST_SCORE) + tl.load(statistics + 3 * index + 1))
        d_capped -= slope * (tl.load(d_results + COLUMNS * index + 1) * SCALE / temperature)
    tl.store(row + token, through_cap(d_capped, scores * temperature, SOFTCAP), token < SIZE)
