"""The plain data that flows between the parts."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tandem.errors import TandemError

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
    messages: list[Message] | None = None  # the completion of a chat prompt, as rewards get it
    starts_in_thinking: bool = False  # the prompt ends in <think>, which the text therefore lacks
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


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()  # besides the model's stop tokens


@dataclass(frozen=True)
class Request:
    """A group of samples. They depend on these fields and the weights, and on nothing else in the batch."""

    prompt_ids: list[int]
    samples: int
    seed: int
    sampling: Sampling


class ServersLost(TandemError):
    """No server is left to generate. `publish` may bring some back."""


class Generator(Protocol):
    """Its methods are never called at the same time, but for `close`."""

    overlaps: bool  # it has hardware of its own, so `generate` may run on another thread during an update

    def publish(self, version: int) -> Metrics:
        """From now on, sample from the trainer's present weights. It comes before the first `generate`."""

    def generate(self, requests: Sequence[Request]) -> list[list[Sample]]:
        """The samples of each request. A stop token or stop text stays in its sample."""

    def sleep(self) -> None:
        """Give up any memory that the trainer's devices need for the update. `publish` follows."""

    def close(self) -> None:
        """End whatever it started."""


def keyed_seed(*key: int | str) -> int:
    """A seed that depends on the key alone."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class Seat:
    """The hardware of one role."""

    devices: tuple[str, ...] = ()  # entries for CUDA_VISIBLE_DEVICES; none on a CPU
    threads: int | None = None  # for each of its processes; None leaves it to PyTorch


@dataclass(frozen=True)
class Placement:
    generation: Literal["shared", "separate", "attached"] = "shared"
    trainer: Seat = Seat()
    servers: tuple[Seat, ...] = ()  # one for each server to start; a shared vLLM or SGLang sits with the trainer
    urls: tuple[str, ...] = ()  # of the servers to attach to: `generator.urls`, or those that a Slurm job started
