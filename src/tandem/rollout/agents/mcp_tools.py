"""The tools of an MCP server, which runs as a child process and is spoken to over stdio."""

import asyncio
import math
import os
import shlex
from typing import Any

from tandem.errors import InputError
from tandem.rollout.agents.tools import Tool

START_SECONDS = 120.0


async def connect(command: str) -> list[Tool]:
    """Start the server and list its tools. It lasts until the runner cancels its tasks."""
    listed: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
    holder = asyncio.create_task(_hold(command, listed))  # the client must be entered and left by one task
    either: list[asyncio.Future[Any]] = [listed, holder]
    await asyncio.wait(either, timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    if listed.done():
        return listed.result()
    cause = holder.exception() if holder.done() else f"it did not answer within {START_SECONDS:g} seconds"
    while isinstance(cause, BaseExceptionGroup):
        cause = cause.exceptions[0]
    if isinstance(cause, ImportError):
        raise InputError("rollout.tools: an MCP server needs the package mcp. Install it: pip install mcp.")
    raise InputError(f"rollout.tools: the MCP server `{command}` did not start: {cause}. Try that command by itself.")


async def _hold(command: str, listed: "asyncio.Future[list[Tool]]") -> None:
    from mcp import ClientSession, StdioServerParameters
    from mcp.client.stdio import stdio_client
    from mcp.types import PaginatedRequestParams

    program, *arguments = shlex.split(command)
    server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
    with open(2, "w", closefd=False) as errors:  # sys.stderr may be the live display, which is no file
        async with stdio_client(server, errors) as streams, ClientSession(*streams) as session:
            await session.initialize()
            page = await session.list_tools()
            described = list(page.tools)
            while page.next_cursor:
                page = await session.list_tools(params=PaginatedRequestParams(cursor=page.next_cursor))
                described += page.tools
            listed.set_result([_tool(session, each) for each in described])
            await asyncio.sleep(math.inf)


def _tool(session: Any, described: Any) -> Tool:
    async def call(**arguments: Any) -> str:
        result = await session.call_tool(described.name, arguments)
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise RuntimeError(text)
        return text

    function = {
        "name": described.name,
        "description": described.description or "",
        "parameters": described.input_schema,
    }
    return Tool(call, {"type": "function", "function": function})
