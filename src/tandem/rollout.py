"""The plain data that flows between the parts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Metrics = dict[str, Any]  # numbers, or None where there was nothing to measure


@dataclass(frozen=True)
class Prompt:
    """One row of the data, ready to sample from."""

    ids: list[int]
    content: str | list[Message]  # what rewards receive as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row, for rewards
    source: str = ""  # where the row is, for messages: "train.jsonl, line 12"


@dataclass(eq=False)
class Sample:
    """One completion. The generator fills in the first block, the sampling stage the second."""

    ids: list[int]
    logprobs: list[float]  # over the full vocabulary, after temperature, before top-p and top-k
    finish_reason: Literal["stop", "length"]
    weight_version: int = 0
    entropy: float = 0.0  # summed over the tokens

    text: str = ""
    rewards: dict[str, float | None] = field(default_factory=dict)  # by function, unweighted
    reward: float | None = None  # the weighted sum; None where no function applies
    extras: dict[str, Any] = field(default_factory=dict)  # what rewards passed to `log_extra`
    advantage: float = 0.0
    loss_mask: list[bool] = field(default_factory=list)  # the tokens that count; all of them by default
    reference_logprobs: list[float] | None = None

    def __post_init__(self) -> None:
        self.loss_mask = self.loss_mask or [True] * len(self.ids)


@dataclass
class Group:
    """The samples of one prompt, which are compared with each other."""

    prompt: Prompt
    samples: list[Sample]

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ. A group whose rewards are all equal teaches nothing."""
        return len({sample.reward for sample in self.samples} - {None}) > 1


@dataclass
class Batch:
    """The scored groups of one step."""

    groups: list[Group]
    metrics: Metrics
    position: int  # prompts taken from the data, up to and including this batch
    epoch: float  # the same, in passes over the data

    @property
    def tokens(self) -> int:
        return sum(len(group.prompt.ids) + len(sample.ids) for group in self.groups for sample in group.samples)


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def select(groups: Iterable[Group], keep: Callable[[Sample], bool]) -> list[Group]:
    """The groups with only the samples to keep, less any group that is left empty."""
    thinned = (Group(group.prompt, list(filter(keep, group.samples))) for group in groups)
    return [group for group in thinned if group.samples]


def to_plain(groups: Iterable[Group]) -> list[dict[str, Any]]:
    """Dicts and lists. Only a prompt's `columns` and a sample's `extras` may hold what JSON cannot."""
    return [{"prompt": vars(group.prompt), "samples": list(map(vars, group.samples))} for group in groups]


def from_plain(groups: Iterable[dict[str, Any]]) -> list[Group]:
    return [Group(Prompt(**group["prompt"]), [Sample(**sample) for sample in group["samples"]]) for group in groups]


@dataclass
class TrainerState:
    """How far the run is. Rewards and callbacks receive it; the counters have the names and units of TRL's."""

    step: int = 0  # finished steps; a step is one sampled batch with all its updates
    total_steps: int = 0
    global_step: int = 0  # finished optimizer updates
    max_steps: int = 0  # optimizer updates in the whole run
    epoch: float = 0.0
    num_input_tokens_seen: int = 0
    should_stop: bool = False  # a callback sets this to end the run after the current step

    @property
    def finished(self) -> bool:
        return self.should_stop or self.global_step >= self.max_steps
