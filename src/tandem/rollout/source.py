"""Where samples come from: one answer for each, or whatever else implements `Source`, such as an agent's episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tandem.data.replies import read_reply
from tandem.errors import TandemError
from tandem.system.event_loop import gather
from tandem.types import Generator, Group, Metrics, Prompt, Request, Sample, Sampling


@dataclass
class Sampled:
    """Groups that have not been scored yet, and what came with them."""

    groups: list[Group]
    metrics: Metrics = field(default_factory=dict)
    rewards: dict[Sample, dict[str, float | None]] = field(default_factory=dict)  # of weight 1, by their names
    environments: dict[Sample, Any] | None = None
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
            return Group(prompt, await generator.generate(Request(prompt.ids, samples, seed, sampling)))

        groups = generator.run(gather(group(seed, prompt) for seed, prompt in seeded_prompts))
        for each in groups:
            for sample in each.samples:
                read_reply(self.tokenizer, each.prompt, sample)
        return Sampled(groups)

    def after_scoring(self) -> None:
        pass
