"""One episode: the chats that an agent has with the model, as the very tokens that the model saw and sampled."""

import asyncio
import copy
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from tandem.data.content import template_options
from tandem.errors import InputError
from tandem.rewards.batch import copy_data
from tandem.rollout.agents.dialect import Dialect, Options
from tandem.rollout.agents.messages import call_ids_in, is_same, normalized
from tandem.rollout.agents.tools import schema_of
from tandem.types import Generator, Message, Prompt, Request, Sampling, Tokens, Turn, keyed_seed

EMPTY_REPLIES = 64  # that an agent gets once its episode has no tokens or turns left, before it is stopped


class EpisodeOver(Exception):
    """The agent goes on asking, although its episode has no tokens or turns left."""


@dataclass(frozen=True)
class Stage:
    """What all the episodes of a batch have in common."""

    generator: Generator
    dialect: Dialect
    sampling: Sampling  # its `max_new_tokens` bounds a whole episode
    max_turns: int
    context: float  # the model's, in tokens
    vocabulary: float
    register: Callable[["LiveEpisode"], tuple[str, str]]  # gives an episode a URL and a key at the chat endpoint


@dataclass(eq=False)
class Exchange:
    """One reply of the model, with what it replied to."""

    history: list[Message]  # the chat, which ends with the reply
    protected: list[Message]  # the same, as it is rendered: text that was added in the episode stays text
    options: Options
    prompt_text: str
    prompt_ids: list[int]
    follows: "Exchange | None"  # the turn whose chat this one continues
    parent: "Exchange | None"  # the same, if its tokens are continued too, because nothing was rewritten
    used: int  # tokens of the episode's budget, up to the end of the reply
    is_first: bool  # its chat is the row's own prompt
    number: int = 0  # decides its randomness, and its place among turns that are otherwise alike
    place: int = 0  # among the calls that the agent's own task has made, which cannot overlap; 0 for any other
    sample: Turn = field(default_factory=lambda: Turn(Tokens([]), [], [], "length"))
    is_malformed: bool = False  # the reply has a tool call that cannot be read

    def call_id(self, index: int) -> str:
        """The id of one of the reply's tool calls. A client that drops the reasoning still names the turn by it."""
        return f"call_{self.number:x}_{index}"

    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts turns in a way that does not depend on when they were asked for."""
        return len(self.history), self.prompt_ids, self.number


class LiveEpisode:
    """What an agent gets: the row's prompt, and the model to chat with.

    `messages` is the prompt as a chat, `row` has the columns of the data, and `seed` is the same for a whole group.
    """

    def __init__(self, stage: Stage, prompt: Prompt, messages: list[Message], group_seed: int, index: int) -> None:
        self.messages = copy.deepcopy(messages)
        self.row = copy_data(prompt.columns)  # its own, as an environment may change a board or a list
        self.seed = group_seed % 2**31  # any library takes that much
        self._stage = stage
        self._prompt = prompt
        self._given = normalized(messages) if messages else []
        self._group_seed = group_seed
        self._index = index
        self._lock = threading.Lock()  # the chat endpoint calls from a thread of its own
        self._turns: list[Exchange] = []
        self._started: list[Future[None]] = []
        self._repeats = Counter[int]()
        self._task = asyncio.current_task()
        self._own_calls = 0
        self._empty_replies = 0
        self._address: tuple[str, str] | None = None
        self._fault: BaseException | None = None  # the generator's, which no agent may swallow

    @property
    def base_url(self) -> str:
        """Where an OpenAI client finds this episode's `chat`."""
        return self._registered()[0]

    @property
    def api_key(self) -> str:
        """The key for `base_url`."""
        return self._registered()[1]

    async def chat(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, max_tokens: int | None = None
    ) -> Message:
        """The model's reply to a chat. `tools` are functions or their JSON schemas; the agent runs the calls itself.

        Once the episode has no tokens or turns left, the reply is empty.
        """
        return reply_of(await take_turn(self, messages, tools, max_tokens))

    def _registered(self) -> tuple[str, str]:
        self._address = self._address or self._stage.register(self)
        return self._address

    def _plan(self, history: list[Message], options: Options, call_ids: set[Any]) -> Exchange:
        """The coming turn, without its sample."""
        dialect = self._stage.dialect
        turns = sorted(self._turns, key=lambda turn: turn.order, reverse=True)

        def closeness(turn: Exchange) -> tuple[int, bool, bool]:
            """Replies that were sampled side by side may differ only in their reasoning."""
            return len(turn.history), turn.call_id(0) in call_ids, turn.history == history[: len(turn.history)]

        earlier = max((turn for turn in turns if _continues(history, turn)), key=closeness, default=None)
        if earlier:
            history = [*earlier.history, *history[len(earlier.history) :]]  # with the reasoning that a client drops
        protected = [*(earlier.protected if earlier else [])]
        protected += [each if each in self._given else dialect.as_text(each) for each in history[len(protected) :]]
        safe_options = {**options, "tools": dialect.as_text(options["tools"])} if "tools" in options else options
        text = dialect.render(protected, safe_options)

        added = None
        if earlier and earlier.options == options:
            replied_at = len(earlier.history) - 1
            added = dialect.continuation(earlier.prompt_text, protected, replied_at, earlier.sample.ids, safe_options)
        is_first = (
            bool(self._prompt.ids) and history == self._given and options == template_options(self._prompt.columns)
        )
        if earlier and added is not None:
            ids = [*earlier.prompt_ids, *earlier.sample.ids, *added]
            used = earlier.used + len(added)
        else:
            ids = self._prompt.ids if is_first and not options.get("tools") else dialect.encode(text)
            replies = [each for each in history if each["role"] == "assistant"]
            quoted = [turn for turn in turns if any(is_same(turn.history[-1], reply) for reply in replies)]
            last = earlier or next(iter(quoted), None)
            used = last.used + max(0, len(ids) - len(last.prompt_ids) - len(last.sample.ids)) if last else 0
        parent = earlier if added is not None else None
        return Exchange(history, protected, options, text, ids, earlier, parent, used, is_first)

    async def _sample(self, turn: Exchange, sampling: Sampling, own_stops: tuple[str, ...]) -> Exchange:
        stage = self._stage
        shares_prompt = turn.prompt_ids[: len(self._prompt.ids)] == self._prompt.ids and bool(self._prompt.ids)
        offset = len(turn.prompt_ids) - len(self._prompt.ids if shares_prompt else _root(turn).prompt_ids)
        request = Request(Tokens(turn.prompt_ids), 1, self._group_seed, sampling, turn.number, offset)
        try:
            (sample,) = await stage.generator.generate(request)
        except Exception as fault:
            self._fault = fault
            raise
        sample.parent = turn.parent.sample if turn.parent else None
        reply, is_malformed = stage.dialect.parse(turn.prompt_ids, sample.ids, turn.options.get("tools"))
        for stop in own_stops:  # as in OpenAI's API, a client does not see its stop text
            reply["content"] = reply["content"].partition(stop)[0]
        turn = replace(
            turn,
            history=[*turn.history, reply],
            protected=[*turn.protected, stage.dialect.as_text(reply, sample.ids)],
            sample=sample,
            used=turn.used + len(sample.ids),
            is_malformed=is_malformed and sample.finish_reason == "stop",
        )
        with self._lock:
            self._turns.append(turn)
        return turn


async def take_turn(
    episode: LiveEpisode,
    messages: Sequence[Any],
    tools: Sequence[Any] | None = None,
    max_tokens: int | None = None,
    stop: tuple[str, ...] = (),
) -> Exchange | None:
    """Sample one reply in an episode. None if it has no tokens or turns left."""
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise InputError(f"max_tokens: should be a whole number above 0, not {max_tokens!r}.")
    stage = episode._stage
    options = template_options(episode._prompt.columns)
    if tools:
        options["tools"] = list(map(schema_of, tools))
    history = normalized(messages)
    with episode._lock:
        turn = episode._plan(history, options, call_ids_in(messages))
        room = int(min(stage.sampling.max_new_tokens - turn.used, stage.context - len(turn.prompt_ids)))
        if room < 1 or len(episode._started) >= stage.max_turns:
            episode._empty_replies += 1
            if episode._empty_replies > EMPTY_REPLIES:
                raise EpisodeOver("The episode has no tokens or turns left.")
            return None
        if max(turn.prompt_ids) >= stage.vocabulary:
            raise InputError("the chat has a token that the model has no embedding for. Use the model's own tokenizer.")
        sampling = replace(
            stage.sampling, max_new_tokens=min(room, max_tokens or room), stop=stage.sampling.stop + stop
        )

        # Randomness is keyed by what is asked, so calls that run side by side may arrive in any order.
        key = keyed_seed(repr(turn.prompt_ids), sampling.max_new_tokens, *stop)
        repeat = episode._repeats[key]
        episode._repeats[key] += 1
        # A plain first turn is the sample of a single-turn run.
        is_plain = turn.is_first and not repeat and sampling == stage.sampling
        turn.number = episode._index if is_plain else keyed_seed(episode._index, key, repeat)
        if asyncio.current_task() is episode._task:
            turn.place = episode._own_calls = episode._own_calls + 1
        done: Future[None] = Future()
        episode._started.append(done)

    # A turn that has started always counts, or the result would depend on when its caller gave up.
    task = asyncio.ensure_future(episode._sample(turn, sampling, stop))
    task.add_done_callback(lambda task: _mark_done(task, done))
    return await asyncio.shield(task)


async def finished_turns(episode: LiveEpisode) -> list[Exchange]:
    """All the turns of an episode whose agent has returned, in an order that does not depend on timing."""
    for number in itertools.count():
        if number == len(episode._started):
            break
        await asyncio.shield(asyncio.wrap_future(episode._started[number]))
    if episode._fault:
        raise episode._fault
    return sorted(episode._turns, key=lambda turn: turn.order)


def was_stopped(episode: LiveEpisode) -> bool:
    """Whether the agent got `EpisodeOver`, or its HTTP form. Whatever it raises after that is no failure."""
    return episode._empty_replies > EMPTY_REPLIES


def reply_of(turn: Exchange | None) -> Message:
    """The message that an agent gets: a copy, with ids on its tool calls."""
    if turn is None:
        return {"role": "assistant", "content": ""}
    reply = copy.deepcopy(turn.history[-1])
    for index, call in enumerate(reply.get("tool_calls", [])):
        call["id"] = turn.call_id(index)
    return reply


def _mark_done(task: "asyncio.Future[Exchange]", done: Future[None]) -> None:
    if not task.cancelled():
        task.exception()  # it has reached the caller, or is the episode's fault
    done.set_result(None)


def _continues(history: list[Message], turn: Exchange) -> bool:
    return len(history) > len(turn.history) and all(map(is_same, turn.history, history))


def _root(turn: Exchange) -> Exchange:
    while turn.parent:
        turn = turn.parent
    return turn
