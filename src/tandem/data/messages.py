"""Brings chat messages to one form, from those that data sets, Arrow, pandas and OpenAI clients write."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tandem.errors import InputError
from tandem.system.images import read_image
from tandem.types import ImageFile, Message

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "chatbot"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
# NumPy prints no comma between the items of an array. Strings are matched only to step over them.
_NUMPY_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}(?=\s+\{)""")
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from["']\s*:\s*["']\w+["']\s*,\s*["']value)["']\s*:""")


def is_chat(value: Any) -> bool:
    """Whether the value is meant as a list of messages, well formed or not."""
    if not isinstance(value, (list, tuple)) or not value or not isinstance(value[0], Mapping):
        return False
    return "role" in value[0] or ("from" in value[0] and "value" in value[0])


def looks_like_chat(text: str) -> bool:
    """Whether the text starts as a list of messages does when it is written out."""
    return _CHAT_START.match(text) is not None


def is_reply(message: Message) -> bool:
    """Whether the model is the one who speaks."""
    return _SHAREGPT_ROLES.get(message["role"], message["role"]) == "assistant"


def parse_literal(text: str) -> Any:
    """The value that a text spells in JSON, or in Python's notation as pandas writes it; None if it spells none."""
    try:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError:
            return ast.literal_eval(_NUMPY_GAP.sub(lambda match: match[1] or "},", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def without_nulls(value: Any) -> Any:
    """A copy in plain lists and dicts, less the keys without a value: Arrow gives each object the keys of all."""
    if isinstance(value, str):
        return value
    if hasattr(value, "model_dump"):  # an object of the OpenAI client
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if not is_absent(item)}
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim):
        return [without_nulls(item) for item in value]
    return value


def is_absent(value: Any) -> bool:
    """Whether the value stands for an empty cell."""
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


def is_empty(value: Any) -> bool:
    """Whether the value is absent, blank text or an empty list."""
    if isinstance(value, str):
        return not value.strip()
    return is_absent(value) or (isinstance(value, list | tuple) and not value)


def read_message(given: Any, number: int, folder: Path | None = None) -> Message:
    """A checked copy of a message. Its content is text, a list of text and image parts, or absent beside tool calls.

    The paths of its images start in `folder`.
    """
    message = without_nulls(given)
    if isinstance(message, dict):
        _tidy(message, folder)
        content = message.get("content")
        calls = message.get("tool_calls", [])
        has_text = isinstance(content, str) or are_parts(content) or (content is None and calls)
        has_role = isinstance(message.get("role"), str) and message["role"].strip()
        if has_role and has_text and _are_calls(calls) and not _has_stray_image(message):
            return message | {"role": message["role"].strip().lower()}  # templates know no "User"
    raise InputError(
        f"message {number} of the prompt is {reprlib.repr(given)}. "
        'Each needs a role and text, as in {"role": "user", "content": "Hello"}. An image is a part of the content, '
        'as in {"type": "image", "image": ...}; audio and video are not supported.'
    )


def texts_of(message: Message) -> list[str]:
    """The text of a checked message, or of each of its parts."""
    content = message.get("content", ())
    return [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]


def image_parts(messages: Iterable[Message]) -> list[Message]:
    """The parts of checked messages that are images, or places for images."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in lists for part in content if part["type"] == "image"]


def images_of(messages: Iterable[Message]) -> list[ImageFile]:
    """The images of checked messages, in order."""
    parts = image_parts(messages)
    if any("image" not in part for part in parts):
        raise InputError('a part {"type": "image"} has no image. Put one under "image", or into a column `images`.')
    return [part["image"] for part in parts]


def joined(*contents: str | list[Message]) -> str | list[Message]:
    """Put checked contents end to end, with neighbouring texts as one. The result is text unless it has an image."""
    parts: list[Message] = []
    for part in (part for content in contents for part in ([_part(content)] if isinstance(content, str) else content)):
        if part["type"] == "text" and parts and parts[-1]["type"] == "text":
            parts[-1] = _part(parts[-1]["text"] + part["text"])
        elif part["type"] != "text" or part["text"]:
            parts.append(part)
    return parts if any(part["type"] == "image" for part in parts) else "".join(part["text"] for part in parts)


def are_parts(content: Any) -> bool:
    """Whether it is a list of content parts, with text or images."""
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and (part.get("type") in _IMAGE_TYPES or (part.get("type") == "text" and isinstance(part.get("text"), str)))
        for part in content
    )


def read_parts(content: list[Any], folder: Path | None = None) -> list[Any]:
    """Bring the parts of a content to one form, and read their images."""
    return [_part(part, folder) for part in content]


def _are_calls(calls: Any) -> bool:
    return isinstance(calls, list) and all(
        isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls
    )


def _has_stray_image(message: Message) -> bool:
    """Whether an image is beside the text of the message, or of one of its parts, where no template would show it."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    holders = [message, *(part for part in parts if part["type"] == "text")]
    return any(not is_empty(holder.get(key)) for holder in holders for key in ("image", "images", "image_url"))


def _tidy(message: Message, folder: Path | None) -> None:
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message.pop("from").strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        if "value" in message:
            message["content"] = message.pop("value")
        if speaker == "function_call" and isinstance(call := parse_literal(str(message.get("content"))), (dict, list)):
            made = [{"type": "function", "function": item} for item in (call if isinstance(call, list) else [call])]
            message.update(role="assistant", content="", tool_calls=made)
    if isinstance(message.get("tool_calls"), str) and isinstance(calls := parse_literal(message["tool_calls"]), list):
        message["tool_calls"] = calls
    if not message.get("tool_calls"):  # templates ask whether the key is there
        message.pop("tool_calls", None)
    content = message.get("content")
    if isinstance(content, (list, dict)):
        message["content"] = read_parts(content if isinstance(content, list) else [content], folder) or ""


def _part(part: Any, folder: Path | None = None) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    if part.get("type") in _IMAGE_TYPES:
        given = next((part[key] for key in _IMAGE_KEYS if not is_empty(part.get(key))), None)
        return {"type": "image"} if given is None else {"type": "image", "image": read_image(given, folder)}
    return {**part, "type": "text"} if part.get("type", "text") in _TEXT_TYPES else part
