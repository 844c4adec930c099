"""Where samples come from: one answer for each, or whatever else implements `Source`, such as an agent's episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tandem.data.replies import single_answer
from tandem.errors import TandemError
from tandem.system.event_loop import gather
from tandem.types import Generator, Group, Metrics, Prompt, Request, Sampling


@dataclass
class Sampled:
    """Groups that have not been scored yet, and what came with them."""

    groups: list[Group]
    metrics: Metrics = field(default_factory=dict)
    breakdown: TandemError | None = None  # if most of them have failed


class Source(Protocol):
    """Makes the samples for some prompts."""

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        """A group of `samples` for each prompt, whose randomness comes from the seed beside it."""

    def after_scoring(self) -> None:
        """Free what was kept for the rewards to look at."""


class SingleTurns:
    """The `Source` of episodes of one turn. Siblings have the same context, so one request asks for them all."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        async def group(seed: int, prompt: Prompt) -> Group:
            turns = await generator.generate(Request(prompt.tokens, samples, seed, sampling))
            return Group(prompt, [single_answer(self.tokenizer, prompt, turn) for turn in turns])

        return Sampled(generator.run(gather(group(seed, prompt) for seed, prompt in seeded_prompts)))

    def after_scoring(self) -> None:
        pass
