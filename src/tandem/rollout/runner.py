"""The interface of what makes a batch's episodes: `AgentRunner`, or the `rollout_func` of a TRL script."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tandem.errors import TandemError
from tandem.types import Generator, Group, Metrics, Prompt, Sampling


@dataclass
class Sampled:
    """Groups that have not been scored yet, and what came with them."""

    groups: list[Group]
    metrics: Metrics = field(default_factory=dict)
    breakdown: TandemError | None = None  # if most of them have failed


class RolloutRunner(Protocol):
    """Makes the episodes for some prompts."""

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        """Make a group of `samples` for each prompt, whose randomness comes from the seed beside it."""

    def after_scoring(self) -> None:
        """Free what was kept for the rewards to look at."""
