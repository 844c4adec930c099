"""One interface to the two kinds of environment: TRL's, whose methods are tools, and Gymnasium's, on text."""

import inspect
import math
from typing import Any

from tandem.data.messages import texts_of
from tandem.errors import InputError
from tandem.rollout.agents.calls import Caller
from tandem.rollout.agents.episode import AgentEpisode
from tandem.rollout.agents.messages import is_text_parts
from tandem.rollout.agents.tools import Tool
from tandem.types import Message

NOT_TOOLS = ("reset", "get_reward", "close")


class Environment:
    """The user's environment for one episode."""

    def __init__(self, instance: Any, call: Caller, api: str | None) -> None:
        """`api` is that of `rollout.environment_api`."""
        self.instance = instance
        self.name = type(instance).__name__
        self._call = call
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
        """Whether it has ended the episode: by a result of `step`, or by setting its attribute `done`."""
        return self._has_ended or getattr(self.instance, "done", False) is True

    def check(self) -> None:
        """Raise InputError if it cannot be played."""
        if not callable(getattr(self.instance, "reset", None)):
            raise InputError(f"rollout.environment: {self.name} has no `reset` method. Add one.")
        _ = self.tools

    async def reset(self, episode: AgentEpisode) -> list[Message]:
        """Start it with the row and the group's seed. Returns the prompt, with the first observation joined to it."""
        parameters = inspect.signature(self.instance.reset).parameters
        offered = {"seed": episode.seed, **episode.row, "prompt": episode.messages}
        if "options" in parameters:
            offered.setdefault("options", episode.row)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        keywords = {name: value for name, value in offered.items() if takes_any or name in parameters}
        observation = await self._call(self.instance.reset, **keywords)
        if self._takes_steps and isinstance(observation, tuple):
            observation = observation[0]
        messages = episode.messages or [{"role": "user", "content": ""}]
        if observation is None:
            return messages
        earlier = "".join(texts_of(messages[-1]))
        separator = "\n\n" if self._takes_steps and earlier else ""  # TRL has none
        return [*messages[:-1], messages[-1] | {"content": earlier + separator + _text_of(observation)}]

    async def step(self, action: str) -> str | None:
        """The observation that answers a reply without tool calls. None if such a reply ends the episode."""
        if not self._takes_steps:
            return None
        outcome = await self._call(self.instance.step, action)
        if not isinstance(outcome, tuple) or len(outcome) not in (4, 5):
            raise InputError(
                f"{self.name}.step returned {outcome!r:.80}. "
                "It should return (observation, reward, terminated, truncated, info). "
                'If it is a tool, set rollout.environment_api = "trl".'
            )
        observation, reward, *endings, _ = outcome
        self._step_rewards.append(as_reward(reward, f"{self.name}.step") or 0.0)
        self._has_ended = any(endings)
        return _text_of("" if observation is None else observation)

    async def reward(self) -> float | None:
        """That of `get_reward`, or else the sum over the steps."""
        if hasattr(self.instance, "get_reward"):
            return as_reward(await self._call(self.instance.get_reward), f"{self.name}.get_reward")
        return math.fsum(self._step_rewards) if self._takes_steps else None

    async def close(self) -> None:
        """Call its `close`, if it has one."""
        if callable(getattr(self.instance, "close", None)):
            await self._call(self.instance.close)


def as_reward(value: Any, source: str) -> float | None:
    """What an agent or an environment returned, as a finite number or None."""
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise InputError(f"{source} gave the reward {value!r:.80}. It should be a finite number, or None.")
    return float(value)


def _text_of(observation: Any) -> str:
    if is_text_parts(observation):
        return "".join(part["text"] for part in observation)
    parts = observation if isinstance(observation, list) else []
    if any(isinstance(part, dict) and part.get("type") in ("image", "image_url", "audio") for part in parts):
        raise InputError("an environment gave an observation that is not text. Images and audio are not supported.")
    return str(observation)
