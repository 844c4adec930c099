"""Finds the prompt in a row and checks it."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from tandem.config.schema import DataConfig
from tandem.data.columns import cell, plain
from tandem.data.template import Template
from tandem.errors import InputError, did_you_mean
from tandem.types import Message

Content = str | list[Message]
CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")  # of messages written out as text


class PromptField:
    """Where a row's prompt comes from: one column, or a template over several."""

    def __init__(self, config: DataConfig) -> None:
        self._template = None if config.prompt_template is None else Template(config.prompt_template)
        self.columns = self._template.columns if self._template else [config.prompt_column]

    def missing(self, found: Collection[str]) -> list[str]:
        names = {plain(name) for name in found}
        return [name for name in self.columns if plain(name) not in names]

    def require(self, found: Collection[str], where: str) -> None:
        """Refuses data that lacks one of `columns`."""
        for name in self.missing(found):
            fix = "Set data.prompt_column, or build the prompt with data.prompt_template."
            if self._template:
                fix = f"data.prompt_template asks for it; if you mean the braces literally, write {{{{{name}}}}}."
            listed = ", ".join(map(repr, found)) or "none"
            raise InputError(f"{where}: no column {name!r}. Columns found: {listed}.{did_you_mean(name, found)} {fix}")

    def read(self, row: Mapping[str, Any]) -> Content:
        """The row's prompt. The caller adds the row's place to an error."""
        if not self._template:
            return checked(cell(row, self.columns[0]))
        values = [cell(row, name) for name in self.columns]
        for name, value in zip(self.columns, values, strict=True):
            if _is_absent(value):
                raise InputError(
                    f"data.prompt_template needs {name!r}, which has no value. Fill it in or drop the row."
                )
        if all(isinstance(value, str) and not value.strip() for value in values):
            raise InputError("the columns of data.prompt_template are all empty. Fill them in or drop the row.")
        return checked(self._template.fill(values))


def is_chat(value: Any) -> bool:
    """Whether the value is meant as a list of messages, well formed or not."""
    return isinstance(value, (list, tuple)) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def checked(value: Any) -> Content:
    """The value as a prompt. Messages are copied, so that nothing downstream can change the data."""
    if isinstance(value, str):
        if value and not value.isspace():
            return _encodable(value)
    elif isinstance(value, (list, tuple)):
        messages = [_message(message, number) for number, message in enumerate(value, 1)]
        for message in messages:
            content = message.get("content")
            if content and not (isinstance(content, str) and content.isspace()):
                return messages
    elif not _is_absent(value):
        raise InputError(f"the prompt is {reprlib.repr(value)}. It must be text or a list of chat messages.")
    raise InputError("the prompt is empty or missing. Fill it in or drop the row.")


def _message(message: Any, number: int) -> Message:
    if isinstance(message, (dict, Mapping)) and isinstance(message.get("role"), str) and message["role"]:
        content = message.get("content")
        if isinstance(content, str):
            _encodable(content)
        if isinstance(content, str) or _is_text_parts(content) or (content is None and message.get("tool_calls")):
            copy = dict(message, role=message["role"].strip().lower())  # templates know no "User"
            if None in copy.values():  # Arrow gives every message every key that any message has
                return {key: value for key, value in copy.items() if value is not None}
            return copy
    raise InputError(
        f"message {number} of the prompt is {reprlib.repr(message)}. "
        'Each needs a role and text, as in {"role": "user", "content": "Hello"}.'
    )


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    )


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for an empty cell


def _encodable(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt has half of a character, {text[error.start]!r}. Remove it.") from None
    return text
