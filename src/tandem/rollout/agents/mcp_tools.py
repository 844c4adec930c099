"""The tools of an MCP server, which runs as a child process and is spoken to over stdio."""

import asyncio
import base64
import functools
import json
import logging
import math
import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any

from tandem.data.messages import parse_literal, read_parts
from tandem.errors import InputError, TandemError
from tandem.rollout.agents.calls import PlayAgain
from tandem.rollout.agents.tools import Tool
from tandem.types import Message

logger = logging.getLogger(__name__)

START_SECONDS = 120.0
ANSWER_SECONDS = 60.0  # after a call has timed out
LOG_TAIL_CHARS = 1000


class McpServer:
    """One server. Messages name it by its `key` in the config, because its command may hold a secret."""

    def __init__(self, key: str, command: str, variables: Sequence[str], shows_images: Callable[[], bool]) -> None:
        """Besides PATH, HOME and the like, it gets only the environment `variables` that are named."""
        if missing := [name for name in variables if name not in os.environ]:
            raise InputError(f"rollout.mcp_env: the variable {missing[0]} is not set. Set it, or remove its name.")
        self.key = key
        self.tools: list[Tool] = []
        self.exits = 0
        self._words = shlex.split(command)
        self._variables = {name: os.environ[name] for name in variables}
        self._client: Any = None  # None while it is down
        self._holder: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._shows_images = shows_images
        self._unshown: set[str] = set()

    async def start(self) -> None:
        """Start the server unless it is running. It lasts until it exits, or the runner cancels its tasks."""
        async with self._starting:
            if self._client is not None:
                return
            if self._holder:
                self._holder.cancel()
            with tempfile.TemporaryFile() as log:  # what it prints may quote the model, so it is not for a terminal
                is_up = asyncio.get_running_loop().create_future()
                self._holder = holder = asyncio.create_task(self._hold(log, is_up))
                await asyncio.wait([is_up, holder], timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if not is_up.done():
                    raise self._not_started(holder, log)

    async def check(self) -> None:
        """Take the server for dead if it does not even list its tools any more."""
        if (client := self._client) is not None:
            try:
                await asyncio.wait_for(client.list_tools(cache_mode="bypass"), ANSWER_SECONDS)
            except Exception:
                self._lose(client)

    def _lose(self, client: Any) -> None:
        if self._client is client:
            self._client = None
            self.exits += 1
            if self.exits == 1:
                logger.warning(f"{self.key}: the MCP server has died. It restarts, and its episodes are played again.")

    async def _hold(self, log: IO[Any], is_up: "asyncio.Future[None]") -> None:
        """Keep the client open. One and the same task must enter it and leave it."""
        from mcp import Client, StdioServerParameters
        from mcp.client.stdio import stdio_client

        server = StdioServerParameters(command=self._words[0], args=self._words[1:], env=self._variables)
        async with Client(stdio_client(server, log)) as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            self.tools = [self._tool(each) for page in pages for each in page.tools]
            self._client = client
            is_up.set_result(None)
            try:
                await asyncio.sleep(math.inf)
            finally:
                if self._client is client:
                    self._client = None

    def _not_started(self, holder: "asyncio.Task[None]", log: IO[bytes]) -> TandemError:
        cause = holder.exception() if holder.done() else f"it did not answer within {START_SECONDS:g} seconds"
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, ImportError):
            return InputError(f"{self.key}: an MCP server needs the package mcp. Install it: pip install mcp.")
        log.seek(0)
        said = f"{getattr(cause, 'strerror', None) or cause}.\n{log.read().decode(errors='replace')}"
        values = [part for word in self._words[1:] if not os.path.exists(word) for part in word.split("=")]  # noqa: PTH110
        for value in [*values, *self._variables.values()]:
            said = said.replace(value, "...") if len(value) > 3 and not value.startswith("-") else said
        kind, when = (TandemError, " again") if self.exits else (InputError, "")
        return kind(
            f"{self.key}: the MCP server did not start{when}: {said[-LOG_TAIL_CHARS:].strip()}\n"
            "Try its command by itself, and name the variables that it needs in rollout.mcp_env."
        )

    def _tool(self, described: Any) -> Tool:
        function = {"name": described.name, "description": described.description or ""}
        schema = {"type": "function", "function": function | {"parameters": described.input_schema}}
        return Tool(functools.partial(self._call, described.name), schema)

    async def _call(self, name: str, /, **arguments: Any) -> list[Message]:
        from mcp.shared.exceptions import ConnectionClosedError

        exited = PlayAgain(f"{self.key}: the MCP server has exited.")
        if (client := self._client) is None:
            raise exited
        try:
            result = await client.call_tool(name, arguments)
        except ConnectionClosedError:
            self._lose(client)
            raise exited from None
        shown = list(map(self._shown, result.content))
        if not _is_among(result.structured_content, [each for each in shown if isinstance(each, str)]):
            shown.append(json.dumps(result.structured_content, ensure_ascii=False))
        if result.is_error:
            raise RuntimeError("\n".join(each for each in shown if isinstance(each, str)))
        lines = [piece for each in shown for piece in ("\n", each)][1:] or [""]
        return read_parts([each if isinstance(each, str) else {"type": "image", "image": each} for each in lines])

    def _shown(self, part: Any) -> str | bytes:
        """Return a part's text, or the file of its image."""
        if part.type == "resource_link":
            return " ".join(filter(None, [f"[{part.name}]({part.uri})", part.description]))
        body = getattr(part, "resource", part)
        if hasattr(body, "text"):
            return body.text
        if self._shows_images() and (body.mime_type or "").startswith("image/"):
            return base64.b64decode(body.blob if part.type == "resource" else body.data)
        if part.type not in self._unshown:
            self._unshown.add(part.type)
            logger.warning(f"{self.key}: a result has a binary part ({part.type}). The model gets only a note of it.")
        return f"[{' '.join(filter(None, [part.type, str(getattr(body, 'uri', ''))]))}]"


def _is_among(structured: Any, texts: list[str]) -> bool:
    """Whether the text has a result's structured content too. Servers wrap a plain value as `{"result": value}`."""
    value = structured["result"] if isinstance(structured, dict) and structured.keys() == {"result"} else structured
    readings = [(text, parse_literal(text)) for text in texts]
    if structured is None or any(structured in both or value in both for both in readings):
        return True
    is_one_each = isinstance(value, list) and 0 < len(value) == len(texts)  # a list comes as a text for each item
    return is_one_each and all(item in both for item, both in zip(value, readings, strict=True))
