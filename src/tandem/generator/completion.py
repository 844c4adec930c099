"""A sample while it grows: its randomness, its tokens and its end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tandem.errors import TandemError
from tandem.generator.interface import Request, Sampling, keyed_seed
from tandem.kernels import Draws
from tandem.model.loading import decode
from tandem.model.policy import Mode
from tandem.rollout import Sample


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

    def uniform(self) -> float:
        """The randomness of the next token: 24 bits, which float32 holds exactly."""
        return (keyed_seed(self.request.seed, self.index, len(self.ids)) >> 39) / 2**24

    def to_sample(self, weight_version: int) -> Sample:
        assert self.finish_reason is not None
        return Sample(self.ids, self.logprobs, self.finish_reason, weight_version, self.entropy)


def advance(completions: Sequence[Completion], logits: Tensor, mode: Mode, stops: Stops) -> None:
    """Give each completion one more token, from its row of the logits."""
    settings = [completion.request.sampling for completion in completions]
    draws = Draws(
        uniform=torch.tensor([completion.uniform() for completion in completions], dtype=torch.float32),
        temperature=torch.tensor([sampling.temperature for sampling in settings], dtype=torch.float32),
        top_p=torch.tensor([sampling.top_p for sampling in settings], dtype=torch.float32),
        top_k=torch.tensor([sampling.top_k for sampling in settings]),
    )
    results = (tensor.tolist() for tensor in mode.kernels.sample(logits, mode.transform, draws))
    for completion, sampling, token, logprob, entropy in zip(completions, settings, *results, strict=True):
        if not math.isfinite(logprob):
            raise TandemError("The model's logits are not finite: training has diverged. Lower optimizer.lr.")
        completion.ids.append(token)
        completion.logprobs.append(logprob)
        completion.entropy += entropy
        if stops.ends(completion.ids, sampling):
            completion.finish_reason = "stop"
        elif len(completion.ids) == sampling.max_new_tokens:
            completion.finish_reason = "length"
