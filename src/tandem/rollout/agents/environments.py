"""One interface to the two kinds of environment: TRL's, whose methods are tools, and Gymnasium's."""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

from tandem.data.content import Content
from tandem.data.messages import is_absent, joined, read_message, texts_of
from tandem.errors import InputError
from tandem.rollout.agents.calls import Call
from tandem.rollout.agents.episode import AgentEpisode, as_reward
from tandem.rollout.agents.messages import content_of
from tandem.rollout.agents.tools import Tool
from tandem.system.event_loop import shared_loop
from tandem.types import Message, Turn

logger = logging.getLogger(__name__)

NOT_TOOLS = ("reset", "get_reward", "close")

_close_errors: set[type] = set()  # that have been reported


class Environment:
    """The user's environment for one episode. Its methods are run through `call`."""

    def __init__(self, instance: Any, call: Call, api: str | None) -> None:
        """`api` is that of `rollout.environment_api`."""
        self.instance = instance
        self.name = type(instance).__name__
        self.call = call
        self._takes_steps = api == "gymnasium" if api else callable(getattr(instance, "step", None))
        self._step_rewards: list[float] = []
        self._has_ended = False

    @property
    def tools(self) -> list[Tool]:
        """Under TRL's conventions, its other public methods, in alphabetical order."""
        if self._takes_steps:
            return []
        names = [name for name in dir(self.instance) if not name.startswith("_") and name not in NOT_TOOLS]
        # Looked up statically, because a property may fail before `reset`.
        methods = [name for name in names if inspect.isfunction(inspect.getattr_static(self.instance, name))]
        return [Tool.of(getattr(self.instance, name)) for name in methods]

    @property
    def gives_reward(self) -> bool:
        """Whether it scores its episode."""
        return self._takes_steps or hasattr(self.instance, "get_reward")

    @property
    def is_done(self) -> bool:
        """Whether it has ended the episode: by a result of `step`, or in TRL's style by setting `done`."""
        return self._has_ended if self._takes_steps else _plain(getattr(self.instance, "done", False)) is True

    def check(self) -> None:
        """Raise InputError if it cannot be played."""
        if not callable(getattr(self.instance, "reset", None)):
            raise InputError(f"rollout.environment: {self.name} has no `reset` method. Add one.")
        _ = self.tools

    async def reset(self, episode: AgentEpisode) -> list[Message]:
        """Start it with the row and the group's seed. Returns the prompt, with the first observation joined to it."""
        observation = await self.call(self.instance.reset, **self._reset_arguments(episode))
        if self._takes_steps and isinstance(observation, tuple) and len(observation) == 2:
            observation = observation[0]
        messages = episode.messages or [{"role": "user", "content": ""}]
        if observation is None:
            return messages
        last = read_message(messages[-1], len(messages))
        separator = "\n\n" if self._takes_steps and any(texts_of(last)) else ""  # TRL has none
        return [*messages[:-1], last | {"content": joined(last.get("content", ""), separator, _shown(observation))}]

    async def step(self, action: str, turn: Turn) -> Content | None:
        """Answer a reply without tool calls, and credit its turn. Returns None if such a reply ends the episode."""
        if not self._takes_steps:
            return None
        outcome = await self.call(self.instance.step, action)
        if not isinstance(outcome, tuple) or len(outcome) not in (4, 5):
            raise InputError(
                f"{self.name}.step returned {outcome!r:.80}. "
                "It should return (observation, reward, terminated, truncated, info). "
                'If it is a tool, set rollout.environment_api = "trl".'
            )
        observation, reward, *endings, _ = outcome
        turn.reward = as_reward(reward, f"{self.name}.step") or 0.0
        self._step_rewards.append(turn.reward)
        self._has_ended = any(endings)
        return _shown("" if observation is None else observation)

    async def reward(self) -> float | None:
        """Return the sum over the steps, or in TRL's style the result of `get_reward`."""
        if self._takes_steps:
            return math.fsum(self._step_rewards)
        if hasattr(self.instance, "get_reward"):
            return as_reward(await self.call(self.instance.get_reward), f"{self.name}.get_reward")
        return None

    async def close(self) -> None:
        """Call its `close`, if it has one. An error there costs the episode nothing."""
        try:
            if callable(getattr(self.instance, "close", None)):
                await self.call(self.instance.close)
        except Exception as error:
            if type(error) not in _close_errors:
                _close_errors.add(type(error))
                logger.warning(f"rollout.environment: {self.name}.close raised {error!r:.300}")

    def _reset_arguments(self, episode: AgentEpisode) -> dict[str, Any]:
        """Pass each column that `reset` names. Its `**kwargs` get Gymnasium's two arguments, or TRL's whole row."""
        parameters = inspect.signature(self.instance.reset).parameters
        given = {name: value for name, value in episode.row.items() if not is_absent(value)}  # mixes fill in None
        optional = {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
        offered = {name: value for name, value in episode.row.items() if name in given or name not in optional}
        offered |= {"prompt": episode.messages, "seed": _plain(given.get("seed", episode.seed))}
        if self._takes_steps or "options" in parameters:
            offered["options"] = given.get("options", given)
        names = set(parameters)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            names.update(["seed", "options"] if self._takes_steps else offered)
        return {name: value for name, value in offered.items() if name in names}


@asynccontextmanager
async def opened(factory: Callable[[], Any], call: Call, api: str | None) -> AsyncIterator[Environment]:
    """Make an environment for the length of the block. It is closed even if it is made too late to be used."""
    made: list[Environment] = []
    abandoned = threading.Event()

    def make() -> None:
        made.append(Environment(factory(), call, api))
        if abandoned.is_set() and made:
            shared_loop().submit(made.pop().close())

    making = asyncio.ensure_future(call(make))
    try:
        await asyncio.shield(making)
        yield made[0]
    finally:
        await asyncio.wait([making])  # after Ctrl-C it may be half made
        abandoned.set()
        if made:
            await made.pop().close()


def _shown(observation: Any) -> Content:
    parts = observation if isinstance(observation, list) else []
    if any(isinstance(part, dict) and part.get("type") == "audio" for part in parts):
        raise InputError("an environment gave an observation with audio, which is not supported.")
    return content_of(observation, lambda value: str(_plain(value)))


def _plain(value: Any) -> Any:
    """Replace NumPy's values by Python's. NumPy would print their types, and leave out most of a large array."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
