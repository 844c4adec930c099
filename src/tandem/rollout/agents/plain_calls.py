"""Tool calls for a chat template that has none: the system message lists the tools, and a call is `name(arguments)`."""

import ast
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from tandem.data.messages import joined
from tandem.types import Message

INSTRUCTION = "To use a tool, write its call on a line of its own. The tools:"
SIMPLE_KEYS = {"type", "title", "description", "default", "nullable"}  # of a schema that its type alone describes
SHARED_KEYS = ("$defs", "definitions", "$ref", "allOf", "anyOf", "oneOf")  # of the schema of all the arguments

_CALL_LINE = re.compile(r"^[ \t]*([\w.-]+)\(.*$", re.MULTILINE)
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)  # as many models have learnt to write it
_STRING_OR_KEYWORD = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?<=[(,])\s*([^\s"'(),=]+)\s*=""")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def with_plain_calls(messages: list[Message], tools: Sequence[Any] | None, result_role: str) -> list[Message]:
    """The chat with its tools, calls and results written out as ordinary text."""
    written: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        text = _written(message, result_role)
        if before and before["role"] == message["role"] == "tool" and result_role == "user":  # roles must alternate
            text["content"] = joined(written.pop()["content"], "\n", text["content"])
        written.append(text)
    return with_listing(written, tools, INSTRUCTION)


def with_listing(messages: list[Message], tools: Sequence[Any] | None, heading: str) -> list[Message]:
    """List the tools at the end of the system message."""
    if not tools:
        return messages
    listing = "\n".join([heading, *(_described(tool.get("function", tool)) for tool in tools)])
    if messages and messages[0]["role"] == "system":
        return [{"role": "system", "content": joined(messages[0]["content"], f"\n\n{listing}")}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def parse_plain_calls(text: str, tools: Sequence[Any]) -> tuple[Message, bool]:
    """The message in a reply, and whether the reply has a call that cannot be read. Then all of it is content."""
    functions = [tool.get("function", tool) for tool in tools]
    parameters = {each["name"]: list(_properties(each)) for each in functions}
    pattern = _TAGGED if _TAGGED.search(text) else _CALL_LINE
    calls: list[Message | None] = []

    def take(match: re.Match[str]) -> str:
        call = _json_call(match[1]) if pattern is _TAGGED else _python_call(match[0], match[1], parameters)
        is_prose = pattern is _CALL_LINE and match[1] not in parameters and not (call and match[0] == text.strip())
        if is_prose:  # such as "f(3)" in the middle of an answer
            return match[0]
        calls.append(call)
        return ""

    content = pattern.sub(take, text).strip()
    if not calls or None in calls:
        return {"role": "assistant", "content": text}, bool(calls)
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}, False


def _properties(function: Message) -> dict[str, Any]:
    return (function.get("parameters") or {}).get("properties") or {}


def _described(function: Message) -> str:
    """Write a tool's line. Where a type would not say what is allowed, the JSON schema stands in its place."""

    def argument(name: str, schema: Any) -> str:
        if not isinstance(schema, dict) or schema.keys() <= SIMPLE_KEYS - {"type"}:
            return name
        is_simple = schema.keys() <= SIMPLE_KEYS and isinstance(schema["type"], str)
        return f"{name}: {schema['type'] if is_simple else json.dumps(schema, ensure_ascii=False)}"

    arguments = ", ".join(itertools.starmap(argument, _properties(function).items()))
    summary = " ".join((function.get("description") or "").split())
    others = {key: value for key, value in (function.get("parameters") or {}).items() if key in SHARED_KEYS}
    return f"{function['name']}({arguments}) {summary} {json.dumps(others) if others else ''}".strip()


def _written(message: Message, result_role: str) -> Message:
    if message["role"] == "tool":
        label = f"Result of {message.get('name') or 'the call'}: " if result_role != "tool" else ""
        return {"role": result_role, "content": joined(label, message["content"])}
    if "tool_calls" not in message:
        return message
    lines = [message["content"]] if message["content"] else []
    for function in (call["function"] for call in message["tool_calls"]):
        arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in function["arguments"].items())
        lines.append(f"{function['name']}({', '.join(arguments)})")
    return {"role": message["role"], "content": "\n".join(lines)}


def _json_call(text: str) -> Message | None:
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments") or {}
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return {"name": name, "arguments": arguments} if isinstance(name, str) and isinstance(arguments, dict) else None


def _python_call(line: str, name: str, parameters: dict[str, list[str]]) -> Message | None:
    """Only literals are read. Nothing that the model wrote is run."""
    keywords: list[str] = []  # a schema's names, such as `from` or `dry-run`, need not be Python's

    def renamed(match: re.Match[str]) -> str:
        keywords.extend(filter(None, [match[1]]))
        return f"k{len(keywords)}=" if match[1] else match[0]

    try:
        call = ast.parse("f" + _STRING_OR_KEYWORD.sub(renamed, line.strip().removeprefix(name)), mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return None
        names = parameters.get(name, [str(index) for index in range(len(call.args))])
        values = [*call.args, *(keyword.value for keyword in call.keywords)]
        nodes = list(zip([*names[: len(call.args)], *keywords], values, strict=True))
        arguments = {key: ast.literal_eval(_JsonConstants().visit(node)) for key, node in nodes}
        if len(arguments) < len(nodes):
            return None
        return {"name": name, "arguments": json.loads(json.dumps(arguments, allow_nan=False))}
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
