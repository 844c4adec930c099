"""An episode under way: its chats with the model, as the very tokens that the model saw and sampled."""

import asyncio
import copy
import itertools
import math
import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tandem.config.data import DataConfig
from tandem.data import Encoder
from tandem.data.content import shown, template_options
from tandem.data.messages import images_of
from tandem.data.replies import Reply, read_reply
from tandem.errors import CannotShowImages, InputError, Skip
from tandem.rollout.agents.chat_format import MARK, ChatFormat, Options
from tandem.rollout.agents.messages import call_ids_in, is_same, normalized
from tandem.rollout.agents.tasks import Place, comes_after, next_place, running_task, tick
from tandem.rollout.agents.tools import schema_of
from tandem.types import Generator, Message, Prompt, Request, Sampling, Tokens, Turn, keyed_seed

NOTHING_LEFT = "The episode has no tokens or turns left."
EMPTY_REPLIES = 64  # that an agent gets once its episode has no tokens or turns left, before it is stopped


class EpisodeOver(Exception):
    """The agent goes on asking, although its episode has no tokens or turns left."""


class ChatTooLong(InputError):
    """A chat leaves no room for a reply in the model's context."""

    def __init__(self, context: float) -> None:
        super().__init__(f"messages: the chat and its tools do not fit the model's context of {context} tokens.")


@dataclass(frozen=True)
class Limits:
    """What bounds an episode, besides its `max_new_tokens`."""

    max_turns: int
    context: float  # the model's, in tokens
    vocabulary: float
    data: DataConfig  # for its limit on prompts


@dataclass
class GroupContext:
    """What the episodes of a group have in common."""

    prompt: Prompt
    seed: int
    size: int
    sampling: Sampling  # its `max_new_tokens` bounds a whole chat
    generator: Generator
    encoder: Encoder
    format: ChatFormat
    limits: Limits

    @cached_property
    def messages(self) -> list[Message]:
        """The prompt as a chat."""
        return self.encoder.messages(shown(self.prompt.content, [image.file for image in self.prompt.images]))

    @cached_property
    def options(self) -> Options:
        """The row's arguments for the chat template."""
        return template_options(self.prompt.columns)

    @cached_property
    def prompt_limit(self) -> float:
        """The longest first prompt. One that is not truncated may take some of the context from the replies."""
        room = self.limits.context - self.sampling.max_new_tokens if self.limits.data.overlong == "truncate" else None
        return min(self.limits.data.max_prompt_tokens or math.inf, room or math.inf)

    @cached_property
    def answers(self) -> "asyncio.Future[list[Turn]]":
        """A reply to the prompt for each episode. They have the same context, so one request asks for them all."""
        request = Request(self.prompt.tokens, self.size, self.seed, self.sampling)
        return asyncio.ensure_future(self.generator.generate(request))


@dataclass(eq=False)
class ChatTurn:
    """One call of the model. Its last four fields are set when the reply has come."""

    context: Tokens
    is_first: bool  # its chat is the row's own prompt
    history: list[Message] = field(default_factory=list)  # the chat, and in the end the reply
    protected: list[Message] = field(default_factory=list)  # the same, as it is rendered: added text stays text
    options: Options = field(default_factory=dict)
    follows: "ChatTurn | None" = field(default=None, repr=False)  # the turn whose chat this one continues
    parent: Turn | None = None  # that turn's tokens, if they are continued too, because nothing was rewritten
    used: int = 0  # tokens of the chat's budget, before the reply
    offset: int = 0  # tokens of the context that come after the prompt
    cut: slice | None = None  # the tokens of its chat's prompt that `data.overlong` has left out
    number: int = 0  # decides its randomness, and its order among turns that are otherwise alike
    place: Place = ()  # in the agent's program
    caller: "asyncio.Task[Any] | None" = None  # None for a call through the endpoint
    ended: int = 0  # by `tick`
    handed_out: Message | None = None  # the copy of its reply that the agent got
    sampled: Turn = field(init=False, repr=False)
    reply: Reply = field(init=False, repr=False)

    def call_id(self, index: int) -> str:
        """Return the id of a tool call in the reply. A client that drops the reasoning still names the turn by it."""
        return f"call_{self.number:x}_{index}"

    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts turns in a way that does not depend on when they were asked for."""
        return len(self.history), self.context.ids, self.number


class Trajectory:
    """Samples the turns of one episode. It is made in the episode's own task."""

    def __init__(self, group: GroupContext, index: int) -> None:
        self.group = group
        self.index = index
        self.task = asyncio.current_task()
        self._lock = threading.Lock()  # the chat endpoint calls from a thread of its own
        self._turns = defaultdict[int, list[ChatTurn]](list)  # by the length of their history
        self._started: list[Future[None]] = []
        self._repeats = Counter[int]()
        self._endpoint_calls: list[Future[None]] = []  # the latest that overlap
        self._endpoint_place: Place = ()
        self._empty_replies = 0
        self._latest: ChatTurn | None = None  # that was started
        self._is_one_chat = self._has_one_caller = True  # either fixes the order of the calls
        self.has_raced = False  # timing may have decided which calls got the last turns
        self.skip: Skip | None = None  # if its prompt is dropped, whatever the agent then does
        self._fault: Exception | None = None  # it ends the batch, and no agent may swallow it

    @property
    def was_stopped(self) -> bool:
        """Whether the agent got `EpisodeOver`, or its HTTP form. Whatever it raises after that is no failure."""
        return self._empty_replies > EMPTY_REPLIES

    async def answer(self) -> None:
        """Play the one turn of the default agent: a reply to the prompt as the data has it, be it text or a chat."""
        await self._sample(ChatTurn(self.group.prompt.tokens, is_first=True, number=self.index))

    async def take_turn(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        max_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        template_args: Options | None = None,
        after: ChatTurn | None = None,
    ) -> ChatTurn | None:
        """Sample the reply to a chat, or to messages that come `after` a turn. None if no tokens or turns are left."""
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise InputError(f"max_tokens: should be a whole number above 0, not {max_tokens!r}.")
        group, limits = self.group, self.group.limits
        options = {**group.options, **(template_args or {})}
        if tools:
            options["tools"] = list(map(schema_of, tools))
        history = [*(after.history if after else []), *normalized(messages)]
        with self._lock:
            try:
                turn = self._plan(history, options, after or self._continued(history, messages))
            except CannotShowImages as fault:
                self._fault = fault
                raise
            budget = group.sampling.max_new_tokens - turn.used
            room = int(min(budget, limits.context - len(turn.context)))
            if room < 1 <= budget:
                raise ChatTooLong(limits.context)
            if room < 1 or not self._has_turn_for(turn):
                self._empty_replies += 1
                if self.was_stopped:
                    raise EpisodeOver(NOTHING_LEFT)
                return None
            if max(turn.context.ids) >= limits.vocabulary:
                raise InputError("the chat has a token that the model has no embedding for. Use its own tokenizer.")
            sampling = replace(
                group.sampling, max_new_tokens=min(room, max_tokens or room), stop=group.sampling.stop + stop
            )
            turn.number = self._number(turn, sampling, stop)
            done = self._start(turn)

        # A turn that has started always counts, or the result would depend on when its caller gave up.
        task = asyncio.ensure_future(self._sample(turn, sampling, stop))
        task.add_done_callback(lambda task: _mark_done(task, done))
        return await asyncio.shield(task)

    async def finished_turns(self) -> list[ChatTurn]:
        """Wait for the turns of an agent that has returned, and list them in an order that timing does not affect."""
        for done in self._started:
            if not done.done():
                await asyncio.shield(asyncio.wrap_future(done))
        if self._fault:
            raise self._fault
        return sorted((turn for turns in self._turns.values() for turn in turns), key=lambda turn: turn.order)

    def latest_turn(self) -> Turn | None:
        """Return the last finished turn that comes before the caller's own place in the program."""
        place = next_place(running_task()) or next_place(self.task)
        with self._lock:
            turns = [turn for each in self._turns.values() for turn in each if not turn.caller or turn.place < place]
        return max(turns, key=lambda turn: (turn.place, turn.order)).sampled if turns else None

    @cached_property
    def _given(self) -> list[Message]:
        return normalized(self.group.messages) if self.group.messages else []

    def _continued(self, history: list[Message], messages: Sequence[Any]) -> ChatTurn | None:
        """Find the latest turn whose chat and reply a history begins with.

        A call that ran side by side with this one may match by chance. It must not count, or timing would.
        """
        for length in range(len(history) - 1, 0, -1):
            found = [
                turn
                for turn in self._turns.get(length, ())
                if not turn.caller or turn.handed_out is messages[length - 1] or comes_after(turn.place, turn.ended)
                if all(map(is_same, turn.history, history))
            ]
            if found:  # replies that were sampled side by side may differ only in their reasoning
                named = call_ids_in(messages[length:])
                start = history[:length]
                return max(found, key=lambda turn: (turn.call_id(0) in named, turn.history == start, turn.order))
        return None

    def _plan(self, history: list[Message], options: Options, earlier: ChatTurn | None) -> ChatTurn:
        """Work out the context of the coming turn."""
        group, chat_format = self.group, self.group.format
        known = earlier.protected if earlier else []
        new = history[len(known) :]
        group.encoder.check_images(new)
        truncates = earlier is None and group.limits.data.overlong == "truncate"
        if not truncates and chat_format.is_far_longer(str([new, options]), group.limits.context):
            raise ChatTooLong(group.limits.context)
        history = [*earlier.history, *new] if earlier else history  # with the reasoning that a client drops
        protected = [*known, *(each if each in self._given else chat_format.as_text(each) for each in new)]
        safe_options = {
            name: value if name != "tools" and value is group.options.get(name) else chat_format.as_text(value)
            for name, value in options.items()
        }
        prompt = (
            group.prompt.tokens if group.encoder.is_chat(group.prompt.content) or group.prompt.images else Tokens([])
        )
        is_first = bool(prompt) and history == self._given and options == group.options
        turn = ChatTurn(prompt, is_first, history, protected, options, earlier, cut=earlier.cut if earlier else None)

        added = None
        if earlier and earlier.options == options:
            added = chat_format.continuation(protected, len(known) - 1, earlier.sampled.ids, safe_options)
        if earlier and added is not None:
            turn.parent = earlier.sampled
            turn.context = earlier.sampled.whole.followed_by(added, group.encoder.locate(added, images_of(new)).images)
            turn.offset = earlier.offset + len(earlier.sampled.ids) + len(added)
        elif not is_first or options.get("tools") or len(prompt) >= group.prompt_limit:
            text = chat_format.render(protected, safe_options)
            turn.context = group.encoder.with_images(text, images_of(protected), chat_format.encode)
            if all(message["role"] != "assistant" or message in self._given for message in history) and not earlier:
                turn.cut = self._limit_prompt(turn.context.ids, protected, safe_options)
            if turn.cut and turn.cut.stop > turn.cut.start:
                turn.context = group.encoder.without(turn.context, turn.cut)
            turn.offset = len(turn.context) - len(prompt) if prompt and turn.context.starts_with(prompt) else 0
        if earlier:
            turn.used = earlier.used + max(len(earlier.sampled.ids), len(turn.context) - len(earlier.context))
        return turn

    def _limit_prompt(self, ids: list[int], chat: list[Message], options: Options) -> slice | None:
        """Apply `data.overlong` to a prompt that tools, an environment or the agent have added to."""
        group, data = self.group, self.group.limits.data
        if data.overlong == "truncate":
            limit = int(min(group.prompt_limit, len(ids)))
            kept = 0
            if "tools" in options and len(ids) > limit:  # without their list, the model could not call them
                blank = [each if each["role"] == "system" else each | {"content": MARK} for each in chat]
                frame = group.format.encode(group.format.render(blank, options))
                kept = min(sum(itertools.takewhile(bool, map(operator.eq, frame, ids))), limit * 3 // 4)
            return slice(kept, kept + len(ids) - limit)
        if len(ids) <= group.prompt_limit:
            return None
        finding = f"{group.prompt.where or 'a row'} makes a prompt of {len(ids):,} tokens in its episode"
        message = f'data.max_prompt_tokens: {finding}. Raise it, or set data.overlong = "truncate".'
        if data.overlong == "drop":
            self.skip = Skip(message)
            raise self.skip
        self._fault = InputError(message)
        raise self._fault

    def _has_turn_for(self, turn: ChatTurn) -> bool:
        """Whether `max_turns` allows another turn. If not, note whether another call could have come before it."""
        self._is_one_chat &= turn.follows is self._latest
        self._has_one_caller &= self._latest is None or self._latest.caller is asyncio.current_task()
        if len(self._started) < self.group.limits.max_turns:
            self._latest = turn
            return True
        self.has_raced |= not (self._is_one_chat or self._has_one_caller)
        return False

    def _number(self, turn: ChatTurn, sampling: Sampling, stop: tuple[str, ...]) -> int:
        """Key a turn's randomness by what is asked, so that calls that run side by side may arrive in any order."""
        key = keyed_seed(repr(turn.context.ids), sampling.max_new_tokens, *stop, *map(repr, turn.context.images))
        repeat = self._repeats[key]
        self._repeats[key] += 1
        is_answer = turn.is_first and not repeat and sampling == self.group.sampling  # as the default agent's
        return self.index if is_answer else keyed_seed(self.index, key, repeat)

    def _start(self, turn: ChatTurn) -> Future[None]:
        """Note who asks for a turn. The endpoint cannot tell, so its calls are in order only if they do not overlap."""
        done: Future[None] = Future()
        self._started.append(done)
        turn.place = next_place(asyncio.current_task())
        if turn.place:
            turn.caller = asyncio.current_task()
            return done
        if all(call.done() for call in self._endpoint_calls):
            self._endpoint_calls, self._endpoint_place = [], next_place(self.task)
        self._endpoint_calls.append(done)
        turn.place = self._endpoint_place
        return done

    async def _sample(self, turn: ChatTurn, sampling: Sampling | None = None, stop: tuple[str, ...] = ()) -> ChatTurn:
        """Generate a turn's reply and parse it. Without `sampling`, it is one of the group's `answers`."""
        group = self.group
        try:
            if sampling is None:
                turn.sampled = (await group.answers)[self.index]
                tools = group.options.get("tools")
                turn.reply = read_reply(group.format.tokenizer, turn.context.ids, turn.sampled.ids, tools)
            else:
                request = Request(turn.context, 1, group.seed, sampling, turn.number, turn.offset)
                (turn.sampled,) = await group.generator.generate(request)
                turn.sampled.parent = turn.parent
                start = len(turn.parent.context) + len(turn.parent.ids) - 1 if turn.parent else 0
                turn.reply = group.format.parse(turn.context.ids[start:], turn.sampled.ids, turn.options.get("tools"))
                for text in stop:  # as in OpenAI's API, a client does not see its stop text
                    turn.reply.message["content"] = turn.reply.message["content"].partition(text)[0]
                turn.protected.append(group.format.as_text(turn.reply.message, turn.sampled.ids))
        except Exception as fault:
            self._fault = fault
            raise
        turn.history.append(turn.reply.message)
        turn.ended = tick()
        with self._lock:
            self._turns[len(turn.history)].append(turn)
        return turn


def reply_of(turn: ChatTurn | None) -> Message:
    """Make the message that an agent gets: a copy, with ids on its tool calls."""
    if turn is None:
        return {"role": "assistant", "content": ""}
    reply = turn.handed_out = copy.deepcopy(turn.reply.message)
    for index, call in enumerate(reply.get("tool_calls", [])):
        call["id"] = turn.call_id(index)
    return reply


def _mark_done(task: "asyncio.Future[ChatTurn]", done: Future[None]) -> None:
    if not task.cancelled():
        task.exception()  # it has reached the caller, or is the episode's fault
    done.set_result(None)
