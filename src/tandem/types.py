"""The plain data that flows between the parts, and the one interface that every generator has."""

import hashlib
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from tandem.errors import TandemError

T = TypeVar("T")
Message = dict[str, Any]
Metrics = dict[str, Any]  # numbers, or None where there was nothing to measure


@dataclass(frozen=True)
class Prompt:
    """One row of the data, ready to sample from."""

    ids: list[int]
    content: str | list[Message]  # what rewards receive as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row, for rewards
    source: str = ""  # where the row is, for messages: "train.jsonl, line 12"
    source_name: str = ""  # which of several sources it is from


@dataclass(eq=False)
class Sample:
    """All that follows a prompt: the model's tokens and, between its turns, tokens that it did not sample.

    The generator fills in the first block of fields, and scoring the second.
    """

    ids: list[int]
    # Over the full vocabulary, after temperature, without filters or penalty. None for a token that was not sampled.
    logprobs: list[float | None]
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
    loss_mask: list[bool] = field(default_factory=list)  # the tokens that count; by default, the sampled ones
    reference_logprobs: list[float] | None = None  # of the sampled tokens
    trajectory: "Trajectory | None" = None  # only a multi-turn episode has one

    def __post_init__(self) -> None:
        self.loss_mask = self.loss_mask or [logprob is not None for logprob in self.logprobs] or [True] * len(self.ids)

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return len(self.ids) - self.logprobs.count(None)

    @property
    def sampled_logprobs(self) -> list[float]:
        """The generator's log-probabilities, without the gaps of the other tokens."""
        return [logprob for logprob in self.logprobs if logprob is not None]

    @property
    def branches(self) -> list["Sample"]:
        """The sequences of tokens that it is trained as: itself, and its forks. Empty if nothing was sampled."""
        return [each for each in (self, *(self.trajectory.forks if self.trajectory else ())) if each.length]

    @property
    def has_failed(self) -> bool:
        """Whether its agent or its environment broke down. Then it has no reward, and no part in the loss."""
        return self.trajectory is not None and self.trajectory.failure is not None

    def fail(self, reason: str) -> None:
        """Mark an episode as failed."""
        assert self.trajectory is not None
        self.trajectory.failure = reason
        self.leave_out_of_loss()

    def leave_out_of_loss(self) -> None:
        """Mask all its tokens."""
        for branch in self.branches:
            branch.loss_mask = [False] * len(branch.ids)

    def where_sampled(self, values: Sequence[T]) -> list[T]:
        """Given a value for each token, those of the sampled tokens."""
        if None not in self.logprobs:
            return list(values)
        return [value for value, logprob in zip(values, self.logprobs, strict=True) if logprob is not None]


@dataclass
class Trajectory:
    """What a multi-turn episode has besides its tokens."""

    prompt: Prompt | None = None  # of its first turn; tools, an environment or an agent may have changed the row's
    spans: list[tuple[str, bool]] = field(default_factory=list)  # its text in stretches, each sampled or not
    forks: list[Sample] = field(default_factory=list)  # the turns after a rewritten history, in their own context
    turns: int = 0
    failure: str | None = None


@dataclass
class Group:
    """The samples of one prompt, which are compared with each other."""

    prompt: Prompt
    samples: list[Sample]

    def prompt_of(self, sample: Sample) -> Prompt:
        """The prompt that a sample's tokens follow."""
        return (sample.trajectory and sample.trajectory.prompt) or self.prompt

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
        """The tokens of all its samples, each counted with its prompt."""
        return sum(
            len(group.prompt.ids) + len(sample.ids) for group in branches_of(self.groups) for sample in group.samples
        )


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    """The samples of all the groups, in order."""
    return [sample for group in groups for sample in group.samples]


def select(groups: Iterable[Group], keep: Callable[[Sample], bool]) -> list[Group]:
    """The groups with only the samples to keep, less any group that is left empty."""
    thinned = (Group(group.prompt, list(filter(keep, group.samples))) for group in groups)
    return [group for group in thinned if group.samples]


def branches_of(groups: Iterable[Group]) -> list[Group]:
    """The groups as the model runs them: every branch of every sample, with those of one prompt together."""
    found: list[Group] = []
    for group in groups:
        by_prompt: dict[tuple[int, ...], Group] = {}
        for branch in (branch for sample in group.samples for branch in sample.branches):
            prompt = group.prompt_of(branch)
            by_prompt.setdefault(tuple(prompt.ids), Group(prompt, [])).samples.append(branch)
        found += by_prompt.values()
    return found


def to_plain(groups: Iterable[Group]) -> list[dict[str, Any]]:
    """The groups as a checkpoint holds them. Only `columns` and `extras` may have values that JSON has not."""

    def plain(sample: Sample) -> dict[str, Any]:
        fields = {name: value for name, value in vars(sample).items() if value is not None}
        if trajectory := sample.trajectory:
            nested = {"prompt": trajectory.prompt and vars(trajectory.prompt), "forks": [*map(plain, trajectory.forks)]}
            fields["trajectory"] = vars(trajectory) | nested
        return fields

    return [{"prompt": vars(group.prompt), "samples": list(map(plain, group.samples))} for group in groups]


def from_plain(groups: Iterable[dict[str, Any]]) -> list[Group]:
    """The reverse of `to_plain`."""

    def sample(fields: dict[str, Any]) -> Sample:
        if plain := fields.get("trajectory"):
            nested = {"prompt": plain["prompt"] and Prompt(**plain["prompt"]), "forks": [*map(sample, plain["forks"])]}
            fields = fields | {"trajectory": Trajectory(**plain | nested)}
        return Sample(**fields)

    return [Group(Prompt(**group["prompt"]), list(map(sample, group["samples"]))) for group in groups]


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
        """Whether no more updates are to be made."""
        return self.should_stop or self.global_step >= self.max_steps


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a sample ends."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()  # besides the model's stop tokens
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the prompt and of the sample so far


@dataclass(frozen=True)
class Request:
    """Asks for samples of one prompt. They depend on these fields and the weights, and on nothing else in the batch."""

    prompt_ids: list[int]
    samples: int
    seed: int
    sampling: Sampling
    # A token's randomness is keyed by the seed, its sample's number in the group, and its position after the prompt.
    first_sample: int = 0  # the number of the first of these samples
    offset: int = 0  # in a later turn, how many of `prompt_ids` come after the group's own prompt

    @property
    def own_seed(self) -> int:
        """One seed for all three, for an engine that takes no more."""
        return keyed_seed(self.seed, self.first_sample, self.offset) if self.first_sample or self.offset else self.seed


@dataclass(frozen=True)
class EngineCounts:
    """What the built-in engine has done: forward passes, and samples that it had to compute again."""

    passes: int = 0
    preemptions: int = 0

    def __add__(self, later: "EngineCounts") -> "EngineCounts":
        return EngineCounts(self.passes + later.passes, self.preemptions + later.preemptions)

    @staticmethod
    def side_by_side(engines: Sequence["EngineCounts"]) -> "EngineCounts":
        """For engines that share a batch: the passes of the busiest, and the preemptions of all."""
        passes = max((counts.passes for counts in engines), default=0)
        return EngineCounts(passes, sum(counts.preemptions for counts in engines))


class ServersLost(TandemError):
    """No server is left to generate. `publish` may bring some back."""


class Generator(Protocol):
    """Samples from the trainer's weights: with the built-in engine on the trainer's devices, or on servers."""

    @property
    def overlaps(self) -> bool:
        """Whether it has hardware of its own, so that another thread may call `run` during an update."""

    @property
    def has_spare_server(self) -> bool:
        """Whether it could go on if one server died."""

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a sample."""

    @property
    def version(self) -> int:
        """That of the weights that were published last."""

    def publish(self, version: int) -> Metrics:
        """From now on, sample from the trainer's present weights. It comes before the first `run`."""

    async def generate(self, request: Request) -> list[Sample]:
        """The samples of a request, each with its stop token or stop text. Await it on any event loop, during `run`."""

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the generator's event loop, and serve its requests until it returns."""

    def take_counts(self) -> EngineCounts | None:
        """What the built-in engine has done since the last call. None for the other engines."""

    def sleep(self) -> None:
        """Give up any memory that the trainer's devices need for the update. `publish` follows."""

    def close(self) -> None:
        """End whatever it started."""


def keyed_seed(*key: int | str) -> int:
    """A seed that depends on the key alone."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class DeviceAssignment:
    """The devices and threads of the trainer, or of one server."""

    devices: tuple[str, ...] = ()  # entries for CUDA_VISIBLE_DEVICES; none on a CPU
    threads: int | None = None  # for each of its processes; None leaves it to PyTorch


class RemoteServer(Protocol):
    """A server that a generator node of the cluster starts."""

    @property
    def name(self) -> str:
        """That of its node."""

    def locate(self) -> str | None:
        """Its present URL, or None while it is on its way. Raises ServersLost, with a clause, if it will not come."""


@dataclass(frozen=True)
class Placement:
    """Where the trainer and the generator run."""

    generation: Literal["shared", "separate", "attached"] = "shared"
    trainer: DeviceAssignment = DeviceAssignment()
    # One for each server to start. A shared vLLM or SGLang has the trainer's devices.
    servers: tuple[DeviceAssignment, ...] = ()
    urls: tuple[str, ...] = ()  # of the servers to attach to: `generator.urls`
    remote: tuple[RemoteServer, ...] = ()  # or else those of the generator nodes
