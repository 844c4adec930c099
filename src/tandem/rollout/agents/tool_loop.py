"""The agent behind `rollout.tools` and `rollout.environment`: ask the model, answer it, and ask again."""

import asyncio
import copy
import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tandem.config.rollout import RolloutConfig
from tandem.errors import InputError
from tandem.rollout.agents.calls import Caller, CallTimeout
from tandem.rollout.agents.environments import Environment
from tandem.rollout.agents.messages import is_text_parts
from tandem.rollout.agents.tools import Tool, by_name
from tandem.rollout.agents.trajectory import ChatTurn, Trajectory
from tandem.system.event_loop import gather
from tandem.types import Message

MALFORMED = "The tool call could not be read."


class ToolLoop:
    """Plays one episode with tools, an environment, or both. `counts` has its calls, failures and time-outs."""

    def __init__(self, trajectory: Trajectory, tools: Sequence[Tool], config: RolloutConfig, call: Caller) -> None:
        self.trajectory = trajectory
        self.tools = tools
        self.config = config
        self.call = call
        self.counts = Counter[str]()
        self.errors: list[tuple[str, Exception]] = []  # what the tools have raised, with their names

    async def play(self, messages: list[Message], environment: Environment | None) -> None:
        """Go on until the model answers without a call, the environment ends the episode, or a limit is reached."""
        tools = by_name([*self.tools, *(environment.tools if environment else ())])
        schemas = [tool.schema for tool in tools.values()]
        turn = None
        for number in range(1, self.config.max_turns + 1):
            turn = await self.trajectory.take_turn(messages, schemas, after=turn)
            if turn is None and number == 1:
                raise InputError("The prompt and its tools leave no room in the model's context. Shorten them.")
            if turn is None:
                return
            reply = turn.reply.message
            is_unreadable = turn.reply.has_unreadable_call and turn.sampled.finish_reason == "stop"
            if tools and ("tool_calls" in reply or is_unreadable):
                if number == self.config.max_turns:  # as in TRL, calls whose results nobody would read do not run
                    return
                messages = await self._results(turn, tools, environment)
            elif environment and (observation := await environment.step(reply["content"])) is not None:
                messages = [{"role": "user", "content": self._shortened(observation)}]
            else:
                return
            if environment and environment.is_done:
                return

    async def _results(self, turn: ChatTurn, tools: dict[str, Tool], environment: Environment | None) -> list[Message]:
        """A message for each call, in their order. Async functions run side by side, and all else in sequence."""
        if turn.reply.has_unreadable_call:
            self.counts.update(calls=1, failures=1)
            return [{"role": self.trajectory.group.format.notice_role, "content": str({"error": MALFORMED})}]
        in_sequence = asyncio.Lock()  # it serves its waiters in order

        async def result(name: str, arguments: dict[str, Any]) -> Message:
            tool = tools.get(name)
            if tool and tool in self.tools and inspect.iscoroutinefunction(tool.function):
                content = await self._run(tool, name, arguments)
            else:
                async with in_sequence:
                    content = "" if environment and environment.is_done else await self._run(tool, name, arguments)
            return {"role": "tool", "name": name, "content": self._shortened(content)}

        functions = [call["function"] for call in turn.reply.message["tool_calls"]]
        return await gather(result(function["name"], function["arguments"]) for function in functions)

    async def _run(self, tool: Tool | None, name: str, arguments: dict[str, Any]) -> str:
        self.counts["calls"] += 1
        try:
            if tool is None:
                raise LookupError(f"Tool {name} not found.")
            return _as_text(await self.call(tool.function, **copy.deepcopy(arguments)))
        except Exception as error:
            self.counts.update(failures=1, timeouts=int(isinstance(error, CallTimeout)))
            if tool is not None:
                self.errors.append((name, error))
            return str({"error": str(error)})

    def _shortened(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # a lone surrogate would stop the tokenizer
        excess = len(text) - self.config.max_result_chars
        return text if excess <= 0 else f"{text[:-excess]}\n[{excess} more characters]"


def _as_text(result: Any) -> str:
    return "".join(str(part["text"]) for part in result) if is_text_parts(result) else str(result)
