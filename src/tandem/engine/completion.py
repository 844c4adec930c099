"""A sample while it grows: its randomness, its tokens and its end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tandem.errors import TandemError
from tandem.kernels import Draws
from tandem.model.loading import decode
from tandem.model.policy import Mode
from tandem.types import Request, Sample, Sampling, keyed_seed


@dataclass(frozen=True)
class Stops:
    token_ids: frozenset[int]
    tokenizer: Any

    def ends(self, ids: list[int], sampling: Sampling) -> bool:
        if ids[-1] in self.token_ids:
            return True
        if not sampling.stop:
            return False
        # A token is at least a byte. One more, because some tokenizers drop the space that starts a text.
        reach = max(len(text.encode()) for text in sampling.stop) + 1
        tail = decode(self.tokenizer, ids[-reach:], clean_up_tokenization_spaces=False)
        return any(text in tail for text in sampling.stop)


class Completion:
    def __init__(self, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.entropy = 0.0
        self.finish_reason: Literal["stop", "length"] | None = None

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_new_tokens - len(self.ids)

    def uniform(self, ahead: int = 0) -> float:
        """The randomness of the next token, or of a later one: 24 bits, which float32 holds exactly."""
        return (keyed_seed(self.request.seed, self.index, len(self.ids) + ahead) >> 39) / 2**24

    def append(self, token: int, logprob: float, entropy: float, stops: Stops) -> None:
        if not math.isfinite(logprob):
            raise TandemError("The model's logits are not finite: training has diverged. Lower optimizer.lr.")
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropy += entropy
        if stops.ends(self.ids, self.request.sampling):
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def to_sample(self, weight_version: int) -> Sample:
        assert self.finish_reason is not None
        return Sample(self.ids, self.logprobs, self.finish_reason, weight_version, self.entropy)


def next_draws(completions: Sequence[Completion]) -> Draws:
    settings = [completion.request.sampling for completion in completions]
    return Draws(
        uniform=torch.tensor([completion.uniform() for completion in completions], dtype=torch.float32),
        temperature=torch.tensor([sampling.temperature for sampling in settings], dtype=torch.float32),
        top_p=torch.tensor([sampling.top_p for sampling in settings], dtype=torch.float32),
        top_k=torch.tensor([sampling.top_k for sampling in settings]),
        filtered=any(sampling.top_k > 0 or sampling.top_p < 1 for sampling in settings),
    )


def advance(completions: Sequence[Completion], logits: Tensor, mode: Mode, stops: Stops) -> None:
    """Give each completion one more token, from its row of the logits."""
    results = (tensor.tolist() for tensor in mode.kernels.sample(logits, mode.transform, next_draws(completions)))
    for completion, token, logprob, entropy in zip(completions, *results, strict=True):
        completion.append(token, logprob, entropy, stops)
