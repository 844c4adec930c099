"""Brings an agent's messages to one form, so that a chat has the same tokens whichever client sent it."""

import copy
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from tandem.data.content import Content
from tandem.data.messages import are_parts, image_parts, joined, parse_literal, read_message, read_parts, texts_of
from tandem.errors import InputError
from tandem.rewards.text import THINKING_FIELDS
from tandem.system.images import data_url, holds_image, is_pil_image
from tandem.types import Message


def normalized(messages: Sequence[Any]) -> list[Message]:
    """Copies with text for content that has no image, objects for arguments, a name on each result, and no call ids."""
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
        message = {"role": read["role"], "content": joined(read.get("content", ""))}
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
    has_same_text = str(first["content"]).strip() == str(second["content"]).strip()
    return has_same_text and first.get("tool_calls") == second.get("tool_calls")


def content_of(result: Any, write: Callable[[Any], str] = str) -> Content:
    """Turn what a tool or an environment gives into a message's content. Its images stay images, wherever they are."""
    items = list(result) if type(result) in (list, tuple) else [result]
    is_parts = bool(items) and all(map(_is_part, items)) and (isinstance(result, list) or items[0]["type"] != "text")
    if is_parts:
        return joined(read_parts(items))
    images: list[Any] = []
    text = write(_without_images(result, images))
    if images and all(is_pil_image(item) or isinstance(item, str) for item in items):
        return joined(
            read_parts([each if isinstance(each, str) else {"type": "image", "image": each} for each in items])
        )
    return joined(read_parts([{"type": "image", "image": image} for image in images]), text)


def _is_part(value: Any) -> bool:
    """Whether it is a part of a content, and not data that merely looks like one, such as a file's type and name."""
    return are_parts([value]) and (value["type"] == "text" or any(map(holds_image, value.values())))


def _without_images(value: Any, images: list[Any]) -> Any:
    """Copy a value with a mark in place of each PIL image, whose text would be its address. They go into `images`."""
    if is_pil_image(value):
        images.append(value)
        return f"image {len(images)}"
    if type(value) is dict:
        return {key: _without_images(item, images) for key, item in value.items()}
    return type(value)(_without_images(item, images) for item in value) if type(value) in (list, tuple) else value


def for_clients(messages: list[Message]) -> list[Message]:
    """Copy messages, with their images as OpenAI's API takes them. `normalized` reads those back as they were."""

    def sendable(part: Message) -> Message:
        return {"type": "image_url", "image_url": {"url": data_url(part["image"])}} if "image" in part else part

    copies = copy.deepcopy(messages)
    for message in copies:
        if isinstance(message.get("content"), list):
            message["content"] = list(map(sendable, message["content"]))
    return copies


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


def with_images_after_results(messages: list[Message]) -> list[Message]:
    """Move the images of tools' results into a user's message after them, for a template that would leave them out."""
    moved: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        own = list(run)
        images = image_parts(own) if are_results else []
        moved += [each | {"content": "".join(texts_of(each))} for each in own] if images else own
        moved += [{"role": "user", "content": images}] if images else []
    return moved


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
