"""Finds the prompt in a row and checks it."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tandem.config.data import DataConfig
from tandem.data.columns import cell, plain
from tandem.data.messages import is_absent, is_chat, is_reply, parse_literal, read_message, texts_of, without_nulls
from tandem.data.template import Template
from tandem.errors import InputError, did_you_mean
from tandem.types import Message

Content = str | list[Message]
MAX_PROMPT_BYTES = 32 * 2**20
OPTION_COLUMNS = ("tools", "chat_template_kwargs")
_EMPTY = "the prompt is empty or missing. Fill it in or drop the row."


@dataclass(slots=True)
class RowPrompt:
    """What a row asks of the model."""

    content: Content
    texts: list[str]  # `texts_in(content)`
    options: dict[str, Any]  # the row's own arguments for the chat template, `tools` among them
    had_reply: bool = False  # the chat ended with a reference reply, which `content` lacks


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

    def read(self, row: Mapping[str, Any], has_options: bool = True) -> RowPrompt:
        """The row's prompt. The caller adds the row's place to an error."""
        options = template_options(row) if has_options else {}
        if self.template:
            return read_prompt(self._fill(self.template, row), options)
        value = cell(row, self.columns[0])
        if self.is_optional and is_absent(value):
            value = [{"role": "user", "content": ""}]
        elif isinstance(value, str) and value[:1] == "[":
            value = _parse_if_chat(value)
        prompt = read_prompt(value, options, may_be_empty=self.is_optional and not isinstance(value, str))
        chat = prompt.content
        if isinstance(chat, str) or not is_reply(chat[-1]) or options.get("continue_final_message", self._continues):
            return prompt
        while chat and is_reply(chat[-1]):
            chat.pop()
        if all(message["role"] == "system" for message in chat):
            raise InputError("the chat has no question before the assistant's reply. Add one or drop the row.")
        return replace(read_prompt(chat, options), had_reply=True)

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


def read_prompt(value: Any, options: dict[str, Any], may_be_empty: bool = False) -> RowPrompt:
    """The value as a prompt. Messages are copied, so that nothing downstream can change the data."""
    content: Content
    if isinstance(value, str):
        content = value
        texts = [value]
    elif isinstance(value, (list, tuple, np.ndarray)):
        content = []
        texts = []
        for given in value:
            message = read_message(given, len(content) + 1)
            content.append(message)
            texts += texts_of(message)
    elif is_absent(value):
        raise InputError(_EMPTY)
    else:
        raise InputError(f"the prompt is {reprlib.repr(value)}. It must be text or a list of chat messages.")
    text = "".join(texts)
    if (not text or text.isspace()) and not (may_be_empty and content):
        raise InputError(_EMPTY)
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt has half of a character, {text[error.start]!r}. Remove it.") from None
    if size > MAX_PROMPT_BYTES:
        raise InputError(f"the prompt has {size:,} bytes, and the limit is {MAX_PROMPT_BYTES:,}. Drop the row.")
    return RowPrompt(content, texts, options)


def texts_in(content: Content) -> list[str]:
    """The text of a prompt, or of each of its messages and their parts."""
    return [content] if isinstance(content, str) else [text for message in content for text in texts_of(message)]


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for the chat template in a row's `chat_template_kwargs` and `tools`."""
    given, tools = (cell(row, name) for name in ("chat_template_kwargs", "tools"))
    options = {} if is_absent(given) or (isinstance(given, str) and not given.strip()) else _structured(given)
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


def _parse_if_chat(value: str) -> Any:
    if value[1:32].lstrip().startswith("{") and len(value) <= MAX_PROMPT_BYTES:
        messages = parse_literal(value)
        if is_chat(messages) and not messages[0].keys().isdisjoint(("content", "value")):
            return messages
    return value
