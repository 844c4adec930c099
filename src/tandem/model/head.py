"""Scores tokens with the output head, a chunk of rows at a time, so that all the logits never exist together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tandem.kernels import LogitTransform

LOGITS_AT_ONCE, MIN_CHUNK_ROWS = 2**25, 128
STOCK_LOGITS_AT_ONCE = 8_000_000  # under 32 MiB, the system's allocator reuses a chunk's memory for the next
GPU_LOGITS_AT_ONCE = 2**28  # each chunk writes a whole gradient of the head

# Given a range of tokens and their scores, it returns the gradient that those scores are expected to get.
ExpectedGradient = Callable[[slice, Tensor], Tensor]
ChunkScorer = Callable[[Tensor, slice], Tensor]  # takes the hidden states of a range of tokens


def logit_rows(vocabulary: int, *, on_gpu: bool, exact: bool) -> int:
    """How many rows of logits are computed at once."""
    at_once = GPU_LOGITS_AT_ONCE if on_gpu else LOGITS_AT_ONCE if exact else STOCK_LOGITS_AT_ONCE
    return max(MIN_CHUNK_ROWS, at_once // vocabulary)


@dataclass(frozen=True)
class Scoring:
    """How logits become the scores of tokens.

    With an `expected_gradient`, each chunk of logits is computed once, and the caller must call `backward` on the
    scores. Without one, the backward pass computes every chunk but the last again.
    """

    kernel: Callable[[Tensor, Tensor, LogitTransform, float], Tensor]  # `token_logprobs` or `token_scores`
    transform: LogitTransform
    temperature: float
    expected_gradient: ExpectedGradient | None = None

    def run(self, head: Callable[[Tensor], Tensor], hidden: Tensor, tokens: Tensor, rows: int) -> Tensor:
        """Score each token from its hidden state, in chunks of `rows`."""

        def score(states: Tensor, chunk: slice) -> Tensor:
            return self.kernel(head(states), tokens[chunk], self.transform, self.temperature)

        # The last chunk's gradient comes first, so it is a full one, whose logits can stay.
        chunks = [slice(max(0, stop - rows), stop) for stop in range(len(tokens), 0, -rows)][::-1]
        if self.expected_gradient and hidden.requires_grad and len(chunks) > 1:
            return _EarlyBackward.apply(hidden, score, chunks, self.expected_gradient)
        *others, last = zip(hidden.split([chunk.stop - chunk.start for chunk in chunks]), chunks, strict=True)
        if torch.is_grad_enabled():
            return torch.cat([*(checkpoint(score, *each, use_reentrant=False) for each in others), score(*last)])
        return torch.cat([score(*each) for each in (*others, last)])


class _EarlyBackward(torch.autograd.Function):
    """Runs each chunk's backward pass straight after its forward pass, with the gradient that is expected.

    A backward pass is linear in its gradient. So if the real one is different, a second pass adds the difference.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, score: ChunkScorer, chunks: list[slice], expected: ExpectedGradient
    ) -> Tensor:
        d_hidden = torch.zeros_like(hidden)
        passes = [_both_passes(hidden, d_hidden, score, chunk, expected) for chunk in reversed(chunks)]
        scores, applied = (torch.cat(parts[::-1]) for parts in zip(*passes, strict=True))
        ctx.save_for_backward(hidden, d_hidden, applied)
        ctx.score = score
        ctx.chunks = chunks
        return scores

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        hidden, d_hidden, applied = ctx.saved_tensors
        for chunk in () if torch.equal(d_scores, applied) else ctx.chunks:
            _both_passes(hidden, d_hidden, ctx.score, chunk, lambda rows, _: d_scores[rows] - applied[rows])
        return d_hidden, None, None, None


@torch.enable_grad()
def _both_passes(
    hidden: Tensor, d_hidden: Tensor, score: ChunkScorer, chunk: slice, expected: ExpectedGradient
) -> tuple[Tensor, Tensor]:
    """Add a chunk's part to the gradients of the head and of `hidden`. Returns its scores and their gradient."""
    states = hidden.detach()[chunk].requires_grad_()
    states.grad = d_hidden[chunk]
    scores = score(states, chunk)
    gradient = expected(chunk, scores.detach()).to(scores).view_as(scores)
    scores.backward(gradient)
    return scores.detach(), gradient
