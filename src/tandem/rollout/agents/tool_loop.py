"""The agent behind `rollout.tools` and `rollout.environment`: ask the model, answer it, and ask again."""

import asyncio
import copy
import inspect
from collections.abc import Sequence
from typing import Any

from tandem.config.rollout import RolloutConfig
from tandem.data.content import Content
from tandem.errors import Skip
from tandem.rollout.agents.calls import Call, CallTimeout, PlayAgain
from tandem.rollout.agents.environments import Environment
from tandem.rollout.agents.messages import content_of
from tandem.rollout.agents.python_tool import python
from tandem.rollout.agents.tools import Tool, by_name
from tandem.rollout.agents.trajectory import ChatTooLong, ChatTurn, Trajectory
from tandem.system.event_loop import gather
from tandem.types import Message

UNREADABLE = "The tool call could not be read."

Record = dict[str, Any]  # of one call, as in `Episode.tool_calls`


class ToolLoop:
    """Plays one episode with tools, an environment, or both."""

    def __init__(self, trajectory: Trajectory, tools: Sequence[Tool], config: RolloutConfig, call: Call) -> None:
        self.trajectory = trajectory
        self.tools = tools
        self.config = config
        self.call = call
        self.records: list[Record] = []
        self.errors: list[tuple[str, Exception]] = []  # what the tools have raised, with their names

    async def play(self, messages: list[Message], environment: Environment | None) -> None:
        """Go on until the model answers without a call, the environment ends the episode, or a limit is reached."""
        tools = by_name([*self.tools, *(environment.tools if environment else ())])
        schemas = [tool.schema for tool in tools.values()]
        turn = await self.trajectory.take_turn(messages, schemas)
        for turns_left in reversed(range(self.config.max_turns)):
            if turn is None:
                return
            known = len(self.records)
            reply = turn.reply.message
            is_unreadable = turn.reply.has_unreadable_call and turn.sampled.finish_reason == "stop"
            if tools and ("tool_calls" in reply or is_unreadable):
                if not turns_left:  # as in TRL, calls whose results nobody would read do not run
                    return
                messages = await self._results(turn, tools, environment)
            elif environment and (observation := await environment.step(reply["content"], turn.sampled)) is not None:
                messages = [{"role": "user", "content": self._fitted(observation)}]
            else:
                return
            if not turns_left or (environment and environment.is_done):
                return
            try:
                turn = await self.trajectory.take_turn(messages, schemas, after=turn)
            except ChatTooLong:
                return
            for record in self.records[known:]:
                record["shown"] = turn is not None

    async def _results(self, turn: ChatTurn, tools: dict[str, Tool], environment: Environment | None) -> list[Message]:
        """Make a message for each call, in their order. Async functions run side by side, and all else in sequence."""
        if turn.reply.has_unreadable_call:
            self.records.append({"name": "", "status": "failed", "result": UNREADABLE, "shown": False})
            return [{"role": self.trajectory.group.format.notice_role, "content": str({"error": UNREADABLE})}]
        in_sequence = asyncio.Lock()  # it serves its waiters in order

        async def result(name: str, arguments: dict[str, Any]) -> tuple[Content, Record | None]:
            tool = tools.get(name)
            if tool and tool in self.tools and inspect.iscoroutinefunction(tool.function):
                return await self._run(self.call, tool, name, arguments)
            async with in_sequence:
                if environment and environment.is_done:
                    return "", None
                call = environment.call if environment and tool not in self.tools else self.call
                return await self._run(call, tool, name, arguments)

        functions = [call["function"] for call in turn.reply.message["tool_calls"]]
        results = await gather(result(function["name"], function["arguments"]) for function in functions)
        self.records += [record for _, record in results if record]
        return [
            {"role": "tool", "name": function["name"], "content": self._fitted(content)}
            for function, (content, _) in zip(functions, results, strict=True)
        ]

    async def _run(self, call: Call, tool: Tool | None, name: str, arguments: dict[str, Any]) -> tuple[Content, Record]:
        record = {"name": name, "status": "ok", "shown": False}
        try:
            if tool is None:
                raise LookupError(f"Tool {name} not found.")
            if tool.function is python:  # the sandbox has its own limit, which does not count the wait for a core
                return await python(**arguments), record
            return content_of(await call(tool.function, **copy.deepcopy(arguments))), record
        except (Skip, PlayAgain):
            raise
        except Exception as error:
            if tool is not None:
                self.errors.append((name, error))
            status = "timeout" if isinstance(error, CallTimeout) else "failed"
            return str({"error": str(error)}), record | {"status": status, "result": self._shortened(str(error))}

    def _fitted(self, content: Content) -> Content:
        if isinstance(content, str):
            return self._shortened(content)
        return [part | {"text": self._shortened(part["text"])} if "text" in part else part for part in content]

    def _shortened(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # a lone surrogate would stop the tokenizer
        excess = len(text) - self.config.max_result_chars
        return text if excess <= 0 else f"{text[:-excess]}\n[{excess} more characters]"
