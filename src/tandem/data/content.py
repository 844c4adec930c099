"""Finds the prompt in a row and checks it."""

import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tandem.config.data import DataConfig
from tandem.data.columns import cell, cells, plain
from tandem.data.image_columns import column_images, with_images
from tandem.data.messages import (
    image_parts,
    images_of,
    is_absent,
    is_chat,
    is_empty,
    is_reply,
    parse_literal,
    read_message,
    texts_of,
    without_nulls,
)
from tandem.data.template import Template
from tandem.errors import InputError, did_you_mean
from tandem.types import ImageFile, Message

Content = str | list[Message]


@dataclass(slots=True)
class RowPrompt:
    """What a row asks of the model."""

    content: Content
    options: dict[str, Any]  # the row's own arguments for the chat template, `tools` among them
    where: str  # the row's place, for messages
    had_reply: bool  # the chat ended with a reference reply, which `content` lacks
    images: list[ImageFile]  # a chat has them among its parts too

    @property
    def shown(self) -> Content:
        """The content with its images."""
        return shown(self.content, self.images)


class PromptField:
    """Where a row's prompt comes from: one column, or a template over several."""

    def __init__(self, config: DataConfig, is_optional: bool = False) -> None:
        """`is_optional` allows a missing or empty prompt, for an environment that gives the task itself."""
        self.is_optional = is_optional
        self.template = None if config.prompt_template is None else Template(config.prompt_template)
        self.columns = self.template.columns if self.template else [config.prompt_column]
        self._continues = config.chat_template_args.get("continue_final_message")

    def missing(self, found: Collection[str]) -> list[str]:
        """Those of `columns` that are not among the names found."""
        names = {plain(name) for name in found}
        return [name for name in self.columns if names.isdisjoint((plain(name), plain(name.partition(".")[0])))]

    def require(self, found: Collection[str], where: str) -> None:
        """Refuses data that lacks one of `columns`."""
        for name in () if self.is_optional else self.missing(found):
            fix = "Set data.prompt_column, or build the prompt with data.prompt_template."
            if self.template:
                fix = f"data.prompt_template asks for it; if you mean the braces literally, write {{{{{name}}}}}."
            listed = ", ".join(map(repr, list(found)[:50])) or "none"
            raise InputError(f"{where}: no column {name!r}. Columns found: {listed}.{did_you_mean(name, found)} {fix}")

    def read(self, row: Mapping[str, Any], where: str, folder: Path = Path()) -> RowPrompt:
        """The prompt of the row that is at `where`. The paths of its images start in `folder`."""
        with located(where):
            options = template_options(row)
            content = self._content(row, folder)
            images = column_images(row, folder)
            if isinstance(content, str):  # it stays text for the rewards, like the prompts without images beside it
                return RowPrompt(content, options, where, False, images)
            chat: Any = with_images(content, images)
            had_reply = is_reply(chat[-1]) and not options.get("continue_final_message", self._continues)
            chat = _without_reply(chat) if had_reply else chat
            return RowPrompt(chat, options, where, had_reply, images_of(chat))

    def _content(self, row: Mapping[str, Any], folder: Path) -> Content:
        if self.template:
            return read_content(self._fill(self.template, row))
        value = cell(row, self.columns[0])
        if self.is_optional and is_absent(value):
            value = [{"role": "user", "content": ""}]
        elif isinstance(value, str) and value.startswith("[") and value[1:32].lstrip().startswith("{"):
            value = chat if is_chat(chat := parse_literal(value)) and {"content", "value"} & set(chat[0]) else value
        return read_content(value, self.is_optional and not isinstance(value, str), folder)

    def _fill(self, template: Template, row: Mapping[str, Any]) -> str:
        values = [cell(row, name) for name in self.columns]
        for name, value in zip(self.columns, values, strict=True):
            if is_absent(value):
                raise InputError(
                    f"data.prompt_template needs {name!r}, which has no value. Fill it in or drop the row."
                )
        if all(isinstance(value, str) and not value.strip() for value in values):
            raise InputError("the columns of data.prompt_template are all empty. Fill them in or drop the row.")
        return template.fill(values)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Puts a row's place before the message of an `InputError` in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_content(value: Any, may_be_empty: bool = False, folder: Path | None = None) -> Content:
    """The value as a prompt. Messages are copied, so that nothing downstream can change the data."""
    content: Content
    if isinstance(value, list | tuple | np.ndarray):
        content = [read_message(message, number, folder) for number, message in enumerate(value, 1)]
    elif isinstance(value, str) or is_absent(value):
        content = "" if is_absent(value) else value
    else:
        raise InputError(f"the prompt is {reprlib.repr(value)}. It must be text or a list of chat messages.")
    text = text_of(content)
    has_image = not isinstance(content, str) and image_parts(content)
    if not text.strip() and not has_image and not (may_be_empty and content):
        raise InputError("the prompt is empty or missing. Fill it in or drop the row.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt has half of a character, {text[error.start]!r}. Remove it.") from None
    return content


def shown(content: Content, images: Sequence[ImageFile]) -> Content:
    """A prompt with its images. A chat has them already, and text becomes a chat to hold them."""
    return with_images(content, images) if isinstance(content, str) else content


def text_of(content: Content) -> str:
    """The text of a prompt, or that of all its messages."""
    return content if isinstance(content, str) else "".join(text for message in content for text in texts_of(message))


def _without_reply(chat: list[Message]) -> Content:
    while chat and is_reply(chat[-1]):
        chat.pop()
    if all(message["role"] == "system" for message in chat):
        raise InputError("the chat has no question before the assistant's reply. Add one or drop the row.")
    return read_content(chat)


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for the chat template in a row's `chat_template_kwargs` and `tools`."""
    given, tools = cells(row, ("chat_template_kwargs", "tools")).values()
    options = {} if is_empty(given) else _structured(given)
    if not isinstance(options, dict):
        raise InputError(f"chat_template_kwargs is {reprlib.repr(given)}. Make it an object, or rename the column.")
    if "chat_template" in options:
        raise InputError("a row cannot bring its own chat_template. Set it in data.chat_template_args.")
    schemas = _structured(tools)
    schemas = [_structured(tool) for tool in schemas] if isinstance(schemas, list) else [schemas]
    if schemas and all(map(_is_tool, schemas)):  # any other column of that name is just data
        options["tools"] = schemas
    elif isinstance(tools, str) and tools.lstrip("[ \n").startswith("{") and schemas == [None]:
        raise InputError("the tools are not valid JSON. Correct them, or rename the column.")
    return options


def _structured(value: Any) -> Any:
    """Data sets often keep an object as JSON text, because Arrow wants one type for a whole column."""
    if isinstance(value, str):
        return parse_literal(value) if value.lstrip().startswith(("[", "{")) else value
    return without_nulls(value)


def _is_tool(value: Any) -> bool:
    if not isinstance(value, dict):
        return callable(value)
    return "function" in value or ("name" in value and not value.keys().isdisjoint(("parameters", "description")))
