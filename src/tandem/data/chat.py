"""Renders chats with the model's chat template."""

import datetime
import json
import re
import string
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count, product
from typing import Any, Literal, NamedTuple

from tandem.data.messages import is_reply, parse_literal, texts_of, with_texts
from tandem.errors import InputError
from tandem.types import Message

# `apply_chat_template` takes these as its own options, so they would never reach the template.
_RESERVED = ("add_generation_prompt", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs")
_MARK = "Qx{}xQ"  # stands in for a text; no template escapes it or reacts to it
_ARGUMENT = "QxargumentxQ"
# The markup of common model families, to notice text that was rendered for another model.
_KNOWN_MARKUP = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[INST]", "<|user|>", "<\uff5cUser\uff5c>")
# Takes the place of the function that reads the clock. Templates can be passed only plain data, not a function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in start_time_fields %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)


class _Form(NamedTuple):
    """One way to write a chat for a template. Templates differ in what they accept, and few say so."""

    system: Literal["given", "renamed", "merged"]  # `developer` as `system`, or both within the user's turn
    content: Literal["given", "text", "parts"]
    arguments: Literal["given", "objects"]  # of tool calls, which OpenAI clients write as JSON text


_FORMS = [
    _Form(*choice)  # type: ignore[arg-type]
    for choice in product(("given", "renamed", "merged"), ("given", "text", "parts"), ("given", "objects"))
]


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
        self._forms: dict[Any, _Form] = {}
        _check_names(args, "data.chat_template_args")

    def text(self, messages: list[Message], options: Mapping[str, Any] | None = None, reply: bool = True) -> str:
        """The rendered chat. With `reply` it ends where the model is to start writing."""
        return self._apply(self._adapted(messages, options or {}), options or {}, reply)

    def ids(self, messages: list[Message], options: Mapping[str, Any] | None = None) -> list[int]:
        """The tokens of `text`, up to where the model is to start writing."""
        return self._apply(self._adapted(messages, options or {}), options or {}, reply=True, tokenize=True)

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The added token that the template ends the assistant's last turn with, as TRL finds it."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ARGUMENT}]
        try:
            _, found, ending = self.text(chat, {"continue_final_message": False}, reply=False).rpartition(_ARGUMENT)
        except InputError:
            return None
        ids = self.tokenizer.encode(ending if found else "", add_special_tokens=False)
        last = next((token for token in reversed(ids) if self.tokenizer.decode([token]).strip()), None)
        return last if last in self.tokenizer.added_tokens_decoder else None

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """Finds the marks of a turn, which show that a text has been through a chat template already."""
        try:
            frame = self.text([{"role": "user", "content": _ARGUMENT}], {"continue_final_message": False})
        except InputError:
            frame = ""
        added = self.tokenizer.added_tokens_decoder.values()
        marks = {token.content for token in added if token.special and token.content in frame}
        marks = {mark for mark in marks if len(mark) > 2 and "think" not in mark}  # prompts ask for those by name
        before, _, after = frame.partition(_ARGUMENT)
        for edge in (before.strip().rpartition("\n")[2], after.strip()):  # such as "### User:"
            if len(edge) > 5 and not edge.isalpha():
                marks.add(edge)
        return re.compile("|".join(map(re.escape, sorted({*marks, *_KNOWN_MARKUP}))))

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template tells the model about the `tools` that it is given."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": _ARGUMENT, "description": "x", "parameters": parameters}}
        try:
            return _ARGUMENT in self.text([{"role": "user", "content": "Hello"}], {"tools": [tool]})
        except InputError:
            return True  # it looks at them, and the real ones will show whether it accepts them

    def _adapted(self, messages: list[Message], options: Mapping[str, Any]) -> list[Message]:
        key = (shape_of(messages), "tools" in options)
        if key not in self._forms:
            self._forms[key] = self._find_form(messages, options)
        return _in_form(messages, self._forms[key])

    def _find_form(self, messages: list[Message], options: Mapping[str, Any]) -> _Form:
        """Renders a chat of the same shape in each form, until all of its texts come out as they went in."""
        numbers = count()
        probe = [
            _with_arguments(with_texts(message, [_MARK.format(next(numbers)) for _ in texts_of(message)]), _marked)
            for message in messages
        ]
        wants_arguments = any(isinstance(f.get("arguments"), str) for m in probe for f in _functions(m))
        usable: list[_Form] = []
        problems: list[InputError] = []
        for form in _FORMS:
            try:
                text = self._apply(_in_form(probe, form), options, reply=True)
                _check_texts(probe, text)
            except InputError as error:
                problems.append(error)
                continue
            if not wants_arguments or (_ARGUMENT in text and f'\\"{_ARGUMENT}' not in text):
                return form
            usable.append(form)
        if not usable:
            raise problems[2]  # of the plainest form: every content as text
        return usable[0]

    def _apply(self, messages: list[Message], options: Mapping[str, Any], reply: bool, tokenize: bool = False) -> Any:
        if not self.has_template:
            raise InputError("the prompt is a chat, but the tokenizer has no chat template. Use text or a chat model.")
        _check_names(options, "chat_template_kwargs")
        args = {**self._args, **options}
        try:
            template = self.tokenizer.get_chat_template(args.get("chat_template"), args.get("tools"))
            if "strftime_now" in template:
                args |= {"chat_template": _FIXED_CLOCK + template, "start_time_fields": self._time_fields}
            return self.tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=reply and not args.get("continue_final_message"),
                tokenize=tokenize,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **args,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the model's chat template refuses the prompt: {error}. "
                "Check the messages, data.system_prompt and data.chat_template_args."
            ) from error


def shape_of(messages: list[Message]) -> tuple[Any, ...]:
    """A key that is equal for chats with the same roles, kinds of content and kinds of tool calls."""
    return tuple([
        message["role"]
        if len(message) == 2 and type(message.get("content")) is str
        else (
            message["role"],
            type(message.get("content")),
            len(texts_of(message)),
            *(type(function.get("arguments")) for function in _functions(message)),
        )
        for message in messages
    ])  # fmt: skip


def _check_names(args: Mapping[str, Any], key: str) -> None:
    for name in args:
        if name in _RESERVED or str(name).startswith("return_"):
            raise InputError(f"{key}.{name} is set by Tandem. Remove it.")


def _check_texts(probe: list[Message], rendered: str) -> None:
    """Many templates skip a role or a kind of content that they do not know, or print a list as Python does."""
    for message in probe:
        if is_reply(message) and "tool_calls" in message:
            continue  # some templates show only the calls
        for mark in texts_of(message):
            printed_list = not isinstance(message["content"], str) and re.search(
                rf"""text["']: ?["']{mark}""", rendered
            )
            if mark not in rendered or printed_list:
                raise InputError(
                    f"the chat template ignores a message with the role {message['role']!r}. "
                    "Use 'system' for the first message only, and then 'user' and 'assistant'."
                )


def _in_form(messages: list[Message], form: _Form) -> list[Message]:
    if form.system != "given":
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    if form.system == "merged":
        messages = list(_without_system(messages))
    if form.content == "text":
        messages = [{**m, "content": "".join(texts_of(m))} for m in messages]
    elif form.content == "parts":
        messages = [{**m, "content": [{"type": "text", "text": text} for text in texts_of(m)]} for m in messages]
    if form.arguments == "objects":
        messages = [_with_arguments(message, _parsed) for message in messages]
    return messages


def _without_system(messages: list[Message]) -> Iterator[Message]:
    """Each system message goes before the text of the next user's turn, or else becomes one."""
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append("".join(texts_of(message)))
        elif waiting and message["role"] == "user":
            yield {**message, "content": "\n\n".join([*filter(None, waiting), "".join(texts_of(message))])}
            waiting = []
        else:
            yield message
    if waiting:
        yield {"role": "user", "content": "\n\n".join(waiting)}


def _functions(message: Message) -> list[dict[str, Any]]:
    """The name and arguments of each of a message's tool calls."""
    calls = message.get("tool_calls")
    functions = [call.get("function", call) for call in calls if isinstance(call, dict)] if type(calls) is list else []
    return [function for function in functions if isinstance(function, dict)]


def _with_arguments(message: Message, convert: Any) -> Message:
    """A copy in which `convert` has been applied to the arguments that are text."""
    if "tool_calls" not in message:
        return message
    message = {**message, "tool_calls": json.loads(json.dumps(message["tool_calls"], default=str))}
    for function in _functions(message):
        if isinstance(function.get("arguments"), str):
            function["arguments"] = convert(function["arguments"])
    return message


def _marked(arguments: str) -> str:
    return json.dumps({"x": _ARGUMENT})


def _parsed(arguments: str) -> Any:
    value = parse_literal(arguments.strip() or "{}")
    return value if isinstance(value, dict) else arguments


def _time_fields(time: datetime.datetime) -> list[tuple[str, str]]:
    """The replacements that turn a format of `strftime` into the given time."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    return [("%%", "\0"), *((code, time.strftime(code)) for code in codes), ("\0", "%")]
