"""A sample while it grows: its randomness, its tokens and its end."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.errors import Diverged
from tandem.kernels import Draws, Penalties
from tandem.model.loading import decode
from tandem.model.policy import Backend
from tandem.types import FinishReason, Request, Sampling, Tokens, Turn, keyed_seed

SMALLEST_TOP_P = 1e-30  # it keeps the likeliest token, while a smaller one could round to 0 and keep none


@dataclass(frozen=True)
class Stops:
    """What ends a sample: the model's stop tokens, and the tokenizer that finds a request's stop texts."""

    token_ids: frozenset[int]
    tokenizer: Any

    def ends(self, ids: list[int], sampling: Sampling) -> bool:
        """Whether the last of these sampled tokens is a stop token, or completes a stop text."""
        if ids[-1] in self.token_ids:
            return True
        if not sampling.stop:
            return False
        # A token is at least a byte. One more, because some tokenizers drop the space that starts a text.
        last = max(len(text.encode()) for text in sampling.stop) + 1
        tail = decode(self.tokenizer, ids[-last:], clean_up_tokenization_spaces=False)
        return any(text in tail for text in sampling.stop)


class Completion:
    """One sample of a request, while the engine generates it."""

    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self.index = request.first_sample + index
        self.tokens = list(request.context.ids)  # the prompt, and then `ids`
        self.whole = Tokens(self.tokens, request.context.images)  # it grows with `tokens`
        self.shared_length = len(self.tokens) - request.offset - 1  # of the start that it has in common with its group
        self.shared_prompt = request.context.key(stop=self.shared_length)
        self.ids: list[int] = []
        self.draft: list[int] = []  # guesses at the tokens that come next, which run in the same pass
        self.logprobs: list[float] = []
        self.entropy = 0.0
        self.finish_reason: FinishReason | None = None

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may get."""
        return self.request.sampling.max_new_tokens - len(self.ids)

    def uniform(self, ahead: int = 0) -> float:
        """The randomness of the next token, or of a later one: 24 bits, which float32 holds exactly."""
        position = self.request.offset + len(self.ids) + ahead
        return (keyed_seed(self.request.seed, self.index, position) >> 39) / 2**24

    def append(self, token: int, logprob: float, entropy: float, stops: Stops) -> None:
        """Add a sampled token, which may end it."""
        if not math.isfinite(logprob):
            raise Diverged("The model's logits are not finite: training has diverged. Lower optimizer.lr.")
        self.ids.append(token)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.entropy += entropy
        if stops.ends(self.ids, self.request.sampling):
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def to_turn(self) -> Turn:
        """Return the result, once it has finished."""
        assert self.finish_reason is not None
        return Turn(self.request.context, self.ids, self.logprobs, self.finish_reason, entropy=self.entropy)


def next_draws(completions: Sequence[Completion]) -> Draws:
    """The randomness and the sampling settings for each completion's next token, and for those after its drafts."""
    rows = [(completion, ahead) for completion in completions for ahead in range(1 + len(completion.draft))]
    settings = [completion.request.sampling for completion, _ in rows]
    return Draws(
        uniform=torch.tensor([completion.uniform(ahead) for completion, ahead in rows], dtype=torch.float32),
        temperature=torch.tensor([sampling.temperature for sampling in settings], dtype=torch.float32),
        top_p=torch.tensor([max(sampling.top_p, SMALLEST_TOP_P) for sampling in settings], dtype=torch.float32),
        top_k=torch.tensor([sampling.top_k for sampling in settings]),
        min_p=torch.tensor([sampling.min_p for sampling in settings], dtype=torch.float32),
        filtered=any(sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0 for sampling in settings),
        penalties=_penalties(rows),
    )


def _penalties(rows: Sequence[tuple[Completion, int]]) -> Penalties | None:
    factors = [completion.request.sampling.repetition_penalty for completion, _ in rows]
    if all(factor == 1 for factor in factors):
        return None
    seen = [list({*completion.tokens, *completion.draft[:ahead]}) for completion, ahead in rows]
    longest = max(map(len, seen))
    tokens = torch.tensor([row + row[:1] * (longest - len(row)) for row in seen])
    return Penalties(torch.tensor(factors, dtype=torch.float32), tokens)


def advance(completions: Sequence[Completion], logits: Tensor, backend: Backend, stops: Stops) -> None:
    """Give each completion a token from its rows of the logits, and another for each right guess of its draft."""
    results = backend.kernels.sample(logits, backend.transform, next_draws(completions))
    outcomes = zip(*(tensor.tolist() for tensor in results), strict=True)
    for completion in completions:
        own = list(itertools.islice(outcomes, 1 + len(completion.draft)))
        for (token, logprob, entropy), guess in itertools.zip_longest(own, completion.draft):
            completion.append(token, logprob, entropy, stops)
            if completion.finish_reason or completion.tokens[-1] != guess:
                break
        completion.draft = []
