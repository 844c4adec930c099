"""The plain data that flows between the parts, and the one interface that every generator has."""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from tandem.errors import TandemError

T = TypeVar("T")
Message = dict[str, Any]
Metrics = dict[str, Any]  # numbers, or None where there was nothing to measure
FinishReason = Literal["stop", "length"]
Spans = list[tuple[str, bool]]  # text in stretches, each with whether the model sampled it


@dataclass(frozen=True)
class ImageFile:
    """An image in the bytes of its file. It is decoded only where its pixels are needed."""

    digest: str
    data: bytes = field(repr=False, compare=False)

    @classmethod
    def of(cls, data: bytes) -> "ImageFile":
        """Name the bytes by their digest."""
        return cls(hashlib.sha256(data).hexdigest()[:32], data)


@dataclass(frozen=True)
class Image:
    """An image in a sequence: the tokens from its first placeholder to its last."""

    start: int
    length: int
    file: ImageFile

    @property
    def stop(self) -> int:
        """The position after its last placeholder."""
        return self.start + self.length

    def moved(self, distance: int) -> "Image":
        """Return the same image, so many tokens later."""
        return replace(self, start=self.start + distance)


@dataclass(frozen=True)
class Tokens:
    """What the model reads. Equal ids may stand for different images, so compare `key`s and never bare ids."""

    ids: list[int]
    images: tuple[Image, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, ids: Sequence[int], images: Iterable[Image] = ()) -> "Tokens":
        """Return these tokens and then those. The positions of `images` count from the first of `ids`."""
        return Tokens([*self.ids, *ids], (*self.images, *(image.moved(len(self)) for image in images)))

    def after(self, count: int) -> "Tokens":
        """Return what follows the first `count` tokens."""
        return Tokens(self.ids[count:], tuple(image.moved(-count) for image in self.images if image.start >= count))

    def key(self, start: int = 0, stop: int | None = None) -> bytes:
        """Identify the tokens from `start` to `stop`, and the images that begin among them."""
        stop = len(self) if stop is None else stop
        images = [(image.start, image.file.digest) for image in self.images if start <= image.start < stop]
        return repr(images).encode() + array("q", self.ids[start:stop]).tobytes()

    def starts_with(self, prefix: "Tokens") -> bool:
        """Whether these tokens begin with those."""
        return self.key(stop=len(prefix)) == prefix.key()


@dataclass(frozen=True)
class Prompt:
    """One row of the data, ready to sample from."""

    ids: list[int]
    content: str | list[Message]  # what rewards receive as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row, for rewards
    where: str = ""  # the row's place, for messages: "train.jsonl, line 12"
    source_name: str = ""  # which entry of `data.train` or `data.eval` it is from
    images: tuple[Image, ...] = ()

    @property
    def tokens(self) -> Tokens:
        """What the model reads."""
        return Tokens(self.ids, self.images)


@dataclass(eq=False)
class Turn:
    """One reply of the model, as a generator returns it."""

    context: Tokens
    ids: list[int]
    logprobs: list[float]  # over the full vocabulary, after the temperature, without filters or penalty
    finish_reason: FinishReason
    weight_version: int = 0
    entropy: float = 0.0  # summed over the tokens
    parent: "Turn | None" = field(default=None, repr=False)  # the turn whose very tokens `context` continues
    reward: float | None = None  # what an environment or an agent gave for this turn

    @property
    def whole(self) -> Tokens:
        """The context and the reply."""
        return self.context.followed_by(self.ids)


@dataclass(eq=False)
class TrainRow:
    """One sequence of tokens to score or to train on. It is all that the trainer's ranks get to see of an episode."""

    prompt: Tokens
    ids: list[int]  # all that follows the prompt: sampled tokens, and between them the results of tools
    sampled: list[bool] = field(default_factory=list)  # for each of `ids`; by default all are
    weight_version: int = 0

    # These have an entry for each sampled token.
    logprobs: dict[str, list[float]] = field(default_factory=dict)  # by model: "sampler", "reference", "teacher"
    advantages: list[float] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)  # by default all count

    images: tuple[Image, ...] = ()  # among `ids`, such as a tool's; their positions count from the first of those

    def __post_init__(self) -> None:
        self.sampled = self.sampled or [True] * len(self.ids)
        self.loss_mask = self.loss_mask or [True] * self.length

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return self.sampled.count(True)

    @property
    def whole(self) -> Tokens:
        """The prompt and all that follows it."""
        return self.prompt.followed_by(self.ids, self.images)

    def where_sampled(self, values: Iterable[T]) -> list[T]:
        """Given a value for each of `ids`, keep those of the sampled tokens."""
        return list(itertools.compress(values, self.sampled))

    def spread(self, values: Iterable[T]) -> list[T | None]:
        """Given a value for each sampled token, put None in the places of the other tokens."""
        remaining = iter(values)
        return [next(remaining) if is_sampled else None for is_sampled in self.sampled]


Tree = list[TrainRow]  # rows with the same prompt, which is computed once for all of them


@dataclass(eq=False)
class Episode:
    """One sample of a group, as rewards, records and callbacks see it. A single answer is an episode of one turn."""

    prompt: Prompt  # of its first turn; tools, an environment or an agent may have changed the group's
    turns: list[Turn]  # the first turn, and then the others in an order that does not depend on timing
    finish_reason: FinishReason = "stop"
    text: str = ""  # of the final reply
    messages: list[Message] | None = None  # the completion of a chat prompt, as rewards get it
    starts_in_thinking: bool = False  # the prompt ends in <think>, which the text therefore lacks
    spans: list[Spans] | None = None  # for each of `rows`; None for a single answer, whose `text` says it all
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # of the tool loop: name, status, result, shown
    environment: Any = None  # for the rewards to look at; it is not stored

    rewards: dict[str, float | None] = field(default_factory=dict)  # by name, unweighted
    reward: float | None = None  # the weighted sum; None where no reward applies
    extras: dict[str, Any] = field(default_factory=dict)  # what rewards passed to `log_extra`
    failure: str | None = None  # the error that its agent or its environment raised
    skipped: str | None = None  # why it has no reward, and no part in the baseline or the loss
    advantage: float = 0.0

    rows: list[TrainRow] = field(default_factory=list)  # its turns as they are trained; `rows_of` makes them

    @property
    def ids(self) -> list[int]:
        """The tokens that follow the prompt. If the history was rewritten, `rows` has further sequences."""
        return self.rows[0].ids if self.rows else []

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return sum(row.length for row in self.rows)


@dataclass
class Group:
    """The samples of one prompt, which are compared with each other."""

    prompt: Prompt
    samples: list[Episode]

    def rewards_differ(self, name: str | None = None) -> bool:
        """Whether the samples differ in the reward of this name, or in their total. Equal rewards teach nothing.

        The total also decides where the named reward does not apply.
        """
        named = {sample.rewards.get(name) for sample in self.samples} - {None} if name else None
        return len(named or {sample.reward for sample in self.samples} - {None}) > 1


@dataclass
class Batch:
    """The scored groups of one step."""

    groups: list[Group]
    metrics: Metrics
    position: int  # prompts taken from the data, up to and including this batch
    epoch: float  # the same, in passes over the data

    @property
    def tokens(self) -> int:
        """The tokens of all its rows, each counted with its prompt."""
        return sum(len(row.prompt) + len(row.ids) for tree in trees_of(self.groups) for row in tree)


def samples_of(groups: Iterable[Group]) -> list[Episode]:
    """List the samples of all the groups, in order."""
    return [sample for group in groups for sample in group.samples]


def trees_of(groups: Iterable[Group]) -> list[Tree]:
    """Collect the rows that have sampled tokens, with those of one group and one prompt together."""
    trees: list[Tree] = []
    for group in groups:
        by_prompt: dict[bytes, Tree] = {}
        for row in (row for sample in group.samples for row in sample.rows if row.length):
            by_prompt.setdefault(row.prompt.key(), []).append(row)
        trees += by_prompt.values()
    return trees


def flatten(trees: Iterable[Tree]) -> list[TrainRow]:
    """List the rows of all the trees, in order."""
    return [row for tree in trees for row in tree]


def select(trees: Iterable[Tree], keep: Callable[[TrainRow], bool]) -> list[Tree]:
    """Keep some of the rows, and the trees that still have any."""
    return [kept for tree in trees if (kept := list(filter(keep, tree)))]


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

    context: Tokens
    samples: int
    seed: int
    sampling: Sampling
    # A token's randomness is keyed by the seed, its sample's number in the group, and its position after the prompt.
    first_sample: int = 0  # the number of the first of these samples
    offset: int = 0  # in a later turn, how many tokens of `context` come after the group's own prompt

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

    async def generate(self, request: Request) -> list[Turn]:
        """Sample a request's replies, each with its stop token or text. Await it on any event loop, during `run`."""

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


@dataclass(frozen=True)
class Placement:
    """Where the trainer and the generator run."""

    generation: Literal["shared", "separate", "attached"] = "shared"
    trainer: DeviceAssignment = DeviceAssignment()
    # One for each server to start. A shared vLLM or SGLang has the trainer's devices.
    servers: tuple[DeviceAssignment, ...] = ()
    urls: tuple[str, ...] = ()  # of the servers to attach to: `generator.urls`
    # Or else those of the generator nodes. Each makes a `ManagedServer` from the servers' config file and token.
    remote: tuple[Callable[[Path, str], Any], ...] = ()
