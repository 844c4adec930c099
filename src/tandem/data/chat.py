"""Renders chats with the model's chat template."""

import datetime
import re
import string
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any

from tandem.data.messages import image_parts, joined, parse_literal, texts_of
from tandem.errors import CannotShowImages, InputError
from tandem.types import Message

_Repair = Callable[[list[Message]], Iterator[Message]]
# `apply_chat_template` takes these as its own options, so they would never reach the template.
_RESERVED = ("add_generation_prompt", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs")
_MARK = "QxmarkxQ"  # stands in for a text; no template escapes it or reacts to it
_QUESTION = {"role": "user", "content": "Hello"}
# The markup of common model families, to notice text that was rendered for another model.
_KNOWN_MARKUP = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[INST]", "<|user|>", "<\uff5cUser\uff5c>")
# Takes the place of the function that reads the clock. Templates can be passed only plain data, not a function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in start_time_fields %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)


class ChatRenderer:
    """The chat template with the run's arguments and date. Every chat of a run is rendered by it.

    The `options` of its methods are further arguments for the template, such as a row's `tools`.
    """

    def __init__(self, tokenizer: Any, args: Mapping[str, Any], started: datetime.datetime | None = None) -> None:
        """`started` is the time that a template gets when it reads the clock. The default is now."""
        self.tokenizer = tokenizer
        self.template_source = args.get("chat_template") or getattr(tokenizer, "chat_template", None)
        self.has_template = bool(self.template_source)
        self._args = dict(args)
        self._time_fields = _time_fields(started or datetime.datetime.now().astimezone())
        self._repairs: dict[Any, _Repair | None] = {}  # by the shape of a chat
        self._content_types: dict[str, list[type]] = {}
        _check_names(args, "data.chat_template_args")

    def text(self, messages: list[Message], options: Mapping[str, Any] | None = None, reply: bool = True) -> str:
        """The rendered chat. With `reply` it ends where the model is to start writing."""
        options = options or {}
        messages = list(map(self._fitted, messages))
        shape = ("tools" in options, *map(_shape_of, messages))
        if shape not in self._repairs:
            if image_parts(messages) and self.has_template and list not in self._types_shown("user"):
                raise CannotShowImages(
                    "the chat template takes only text, and so cannot show an image. Set data.chat_template to a "
                    "template for images, such as that of the model's processor."
                )
            self._repairs[shape] = self._find_repair(messages, options)
        if repair := self._repairs[shape]:
            messages = list(map(self._fitted, repair(messages)))
        return self._apply(messages, options, reply)

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The added token that the template ends the assistant's last turn with, as TRL finds it."""
        chat = [_QUESTION, {"role": "assistant", "content": _MARK}]
        try:
            _, found, ending = self.text(chat, {"continue_final_message": False}, reply=False).rpartition(_MARK)
        except InputError:
            return None
        ids = self.tokenizer.encode(ending if found else "", add_special_tokens=False)
        last = next((token for token in reversed(ids) if self.tokenizer.decode([token]).strip()), None)
        return last if last in self.tokenizer.added_tokens_decoder else None

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text that the template writes before a user's question, and after it up to the assistant's reply."""
        try:
            text = self.text([{"role": "user", "content": _MARK}], {"continue_final_message": False})
        except InputError:
            text = ""
        return text.partition(_MARK)[0], text.rpartition(_MARK)[2]

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """Finds the marks of a turn, which show that a text has been through a chat template already."""
        before, after = self.frame
        added = self.tokenizer.added_tokens_decoder.values()
        marks = {token.content for token in added if token.special and token.content in before + _MARK + after}
        marks = {mark for mark in marks if len(mark) > 2 and "think" not in mark}  # prompts ask for those by name
        for edge in (before.strip().rpartition("\n")[2], after.strip()):  # such as "### User:"
            if len(edge) > 5 and not edge.isalpha():
                marks.add(edge)
        return re.compile("|".join(map(re.escape, sorted({*marks, *_KNOWN_MARKUP}))))

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template tells the model about the `tools` that it is given."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": _MARK, "description": "x", "parameters": parameters}}
        try:
            return _MARK in self.text([_QUESTION], {"tools": [tool]})
        except InputError:
            return True  # it looks at them, and the real ones will show whether it accepts them

    @cached_property
    def _needs_parsed_arguments(self) -> bool:
        """Whether a call's arguments come out right as an object, but not as the JSON text of OpenAI's clients."""

        def shows(arguments: Any) -> bool:
            call = {"id": "c00000000", "type": "function", "function": {"name": "f", "arguments": arguments}}
            result = {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": "1"}
            try:
                text = self._apply([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result], {})
            except InputError:
                return False
            return _MARK in text and f'\\"{_MARK}' not in text

        return shows({"x": _MARK}) and not shows(f'{{"x": "{_MARK}"}}')

    def _fitted(self, message: Message) -> Message:
        """The message with a role, a type of content and arguments that the template can show."""
        if message["role"] == "developer" and not self._types_shown("developer"):
            message = message | {"role": "system"}
        types = self._types_shown(message["role"]) or self._types_shown("user")[:1] or [str]
        if "content" in message and type(message["content"]) not in types and not image_parts([message]):
            message = _with_texts(message, texts_of(message), types[0])
        if "tool_calls" in message and self._needs_parsed_arguments:
            message = message | {"tool_calls": list(map(_with_parsed_arguments, message["tool_calls"]))}
        return message

    def _types_shown(self, role: str) -> list[type]:
        """The types of content that the template shows for a role: text, a list of parts, both or neither."""
        if role not in self._content_types:
            # One that shows only the first part of a list is given text instead, if it takes that.
            self._content_types[role] = self._try_types(role, ["Hello", "there"]) or self._try_types(role, ["Hello"])
        return self._content_types[role]

    def _try_types(self, role: str, texts: list[str]) -> list[type]:
        shown: list[type] = []
        for kind in (str, list):
            chat = [_with_texts({"role": role}, texts, kind)]
            if role != "user":
                question = self._fitted(_QUESTION)
                chat = [question, *chat, question] if role == "assistant" else [*chat, question]
            with suppress(InputError):
                self._require_texts(chat, {})
                shown.append(kind)
        return shown

    def _find_repair(self, messages: list[Message], options: Mapping[str, Any]) -> _Repair | None:
        """What a chat of this shape needs for the template to show all of it. Raises InputError if nothing helps."""
        for repair in (None, _with_content):
            with suppress(InputError):
                self._require_texts(list(map(self._fitted, repair(messages))) if repair else messages, options)
                return repair
        self._require_texts(list(map(self._fitted, _without_system(messages))), options)
        return _without_system

    def _require_texts(self, messages: list[Message], options: Mapping[str, Any]) -> None:
        """Renders marks in place of the texts, and raises InputError if the template silently loses one."""
        numbers = count()
        marked = [_marked(message, numbers) for message in messages]
        rendered = self._apply(marked, options)
        for message in marked:
            for mark in texts_of(message) if "tool_calls" not in message else ():  # some templates show only the calls
                is_printed = type(message["content"]) is list and re.search(rf"""text["']: ?["']{mark}""", rendered)
                if mark not in rendered or is_printed:
                    raise InputError(
                        f"the chat template ignores a message with the role {message['role']!r}. "
                        "Use 'system' for the first message only, and then 'user' and 'assistant'."
                    )

    def _apply(self, messages: list[Message], options: Mapping[str, Any], reply: bool = True) -> str:
        if not self.has_template:
            raise InputError("the prompt is a chat, but the tokenizer has no chat template. Use text or a chat model.")
        _check_names(options, "chat_template_kwargs")
        args = {**self._args, **options}
        try:
            template = self.tokenizer.get_chat_template(args.get("chat_template"), args.get("tools"))
            if "strftime_now" in template:
                args |= {"chat_template": _FIXED_CLOCK + template, "start_time_fields": self._time_fields}
            reply = reply and not args.get("continue_final_message")
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False, **args)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the model's chat template refuses the prompt: {error}. "
                "Check the messages, data.system_prompt and data.chat_template_args."
            ) from error


def _check_names(args: Mapping[str, Any], key: str) -> None:
    for name in args:
        if name in _RESERVED or str(name).startswith("return_"):
            raise InputError(f"{key}.{name} is set by Tandem. Remove it.")


def _shape_of(message: Message) -> tuple[Any, ...]:
    arguments = (type(call.get("function", call).get("arguments")) for call in message.get("tool_calls", ()))
    return (
        message["role"],
        type(message.get("content")),
        len(texts_of(message)),
        len(image_parts([message])),
        *arguments,
    )


def _marked(message: Message, numbers: Iterator[int]) -> Message:
    marks = [f"{_MARK}{next(numbers)}x" for _ in texts_of(message)]
    return _with_texts(message, marks, type(message["content"])) if marks else message


def _with_texts(message: Message, texts: list[str], kind: type) -> Message:
    """A copy of the message whose content is these texts, joined or as a list of parts. Its images stay in place."""
    if image_parts([message]):
        remaining = iter(texts)
        parts = [part | {"text": next(remaining)} if part["type"] == "text" else part for part in message["content"]]
        return message | {"content": parts}
    return message | {"content": "".join(texts) if kind is str else [{"type": "text", "text": text} for text in texts]}


def _with_content(messages: list[Message]) -> Iterator[Message]:
    """Some templates fail on a turn that has only tool calls."""
    return ({"content": ""} | message for message in messages)


def _without_system(messages: list[Message]) -> Iterator[Message]:
    """Each system message goes before the text of the next user's turn, or else becomes one."""
    waiting: list[str] = []
    for message in _with_content(messages):
        if message["role"] in ("system", "developer"):
            waiting.append("".join(texts_of(message)))
        elif waiting and message["role"] == "user":
            yield {**message, "content": joined(*(f"{text}\n\n" for text in waiting if text), message["content"])}
            waiting = []
        else:
            yield message
    if waiting:
        yield {"role": "user", "content": "\n\n".join(waiting)}


def _with_parsed_arguments(call: Message) -> Message:
    if "function" in call:
        return call | {"function": _with_parsed_arguments(call["function"])}
    text = call.get("arguments")
    parsed = parse_literal(text.strip() or "{}") if isinstance(text, str) else None
    return call | {"arguments": parsed} if isinstance(parsed, dict) else call


def _time_fields(time: datetime.datetime) -> list[tuple[str, str]]:
    """The replacements that turn a format of `strftime` into the given time."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    return [("%%", "\0"), *((code, time.strftime(code)) for code in codes), ("\0", "%")]
