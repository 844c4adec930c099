"""Brings an agent's messages to one form, so that a chat has the same tokens whichever client sent it."""

import json
from collections.abc import Sequence
from typing import Any

from tandem.data.messages import parse_literal, read_message, texts_of
from tandem.errors import InputError
from tandem.rewards.text import THINKING_FIELDS
from tandem.types import Message


def normalized(messages: Sequence[Any]) -> list[Message]:
    """Copies with text for content, objects for arguments, a name on each result, and no call ids."""
    if isinstance(messages, str | dict) or not messages:
        raise InputError("messages: pass a list of messages, each with a role and a content.")
    found: list[Message] = []
    unanswered: list[tuple[Any, str]] = []  # the id and the name of each call
    for number, given in enumerate(messages, 1):
        if _is_simple(given):  # an agent passes its whole chat in each turn, so this must be quick
            found.append(given.copy())
            continue
        given = given.model_dump() if hasattr(given, "model_dump") else given
        read = read_message({"content": "", **_present(given)} if isinstance(given, dict) else given, number)
        message = {"role": read["role"], "content": "".join(texts_of(read))}
        message |= {field: read[field] for field in ("name", *THINKING_FIELDS) if field in read}
        if given.get("tool_calls"):  # as given, because a null among the arguments is a value
            calls = [call.model_dump() if hasattr(call, "model_dump") else call for call in given["tool_calls"]]
            message["tool_calls"] = [_call(call, number) for call in calls]
            unanswered = [(call.get("id"), call.get("function", call)["name"]) for call in calls]
        if read["role"] == "tool":
            answered = next((call for call in unanswered if call[0] == read.get("tool_call_id")), None)
            answered = answered or next(iter(unanswered), (None, ""))
            unanswered = [call for call in unanswered if call is not answered]
            message = {"role": "tool", "name": read.get("name") or answered[1], "content": message["content"]}
        found.append(message)
    return found


def call_ids_in(messages: Sequence[Any]) -> set[Any]:
    """The ids of the calls that these messages, as the agent gave them, hold the results of."""
    ids = (message.get("tool_call_id") for message in messages if isinstance(message, dict))
    return {each for each in ids if isinstance(each, str)}


def is_same(first: Message, second: Message) -> bool:
    """Whether two normalized messages say the same. Clients drop a reply's reasoning, and trim its text."""
    if first == second or not first["role"] == second["role"] == "assistant":
        return first == second
    return first["content"].strip() == second["content"].strip() and first.get("tool_calls") == second.get("tool_calls")


def is_text_parts(value: Any) -> bool:
    """Whether it is a list of content parts with text, and not just any list of objects."""
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in value)


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Normalized messages with ids that depend only on their place. Some templates want nine letters or digits."""
    marked, unanswered = [], list[str]()
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"c{place:05d}{index:03d}", **call} for index, call in enumerate(message["tool_calls"])]
            unanswered = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": unanswered.pop(0) if unanswered else f"c{place:05d}999"}
        marked.append(message)
    return marked


def with_json_arguments(message: Message) -> Message:
    """The message with its calls' arguments as JSON text, as OpenAI's API and some templates have them."""
    if "tool_calls" not in message:
        return message

    def convert(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return message | {"tool_calls": list(map(convert, message["tool_calls"]))}


def _is_simple(message: Any) -> bool:
    is_pair = type(message) is dict and len(message) == 2
    return is_pair and type(message.get("content")) is str and message.get("role") in ("system", "user", "assistant")


def _present(message: Message) -> Message:
    return {key: value for key, value in message.items() if value is not None and key != "tool_calls"}


def _call(call: Any, number: int) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = function.get("arguments") or {}
        arguments = parse_literal(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    raise InputError(f"message {number} has the tool call {call!r:.100}. It needs a name, and an object of arguments.")
