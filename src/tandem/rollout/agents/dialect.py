"""How one model's chats are written as tokens and read back, tool calls included."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tandem.data import ChatRenderer
from tandem.data.replies import assistant_message, opens_thinking, reply_text
from tandem.errors import InputError
from tandem.model.loading import decode
from tandem.rewards.text import THINKING_FIELDS
from tandem.rollout.agents import call_syntax
from tandem.rollout.agents.messages import normalized, with_call_ids, with_json_arguments
from tandem.rollout.agents.plain_calls import parse_plain_calls, with_plain_calls
from tandem.types import Message

logger = logging.getLogger(__name__)

Options = Mapping[str, Any]  # arguments for the chat template, among them `tools`

BREAK = "\ufdd0"  # a character that Unicode reserves for a program's own use. Text is tokenized in pieces between them.
MARK = "qxendxq"
QUESTION: Message = {"role": "user", "content": "qxquestion"}
RESULT: Message = {"role": "tool", "name": call_syntax.NAMES[0], "content": "qxresult"}


@dataclass(frozen=True)
class CallStyle:
    """The form in which a chat template takes tool calls."""

    with_ids: bool
    json_arguments: bool

    def apply(self, messages: list[Message]) -> list[Message]:
        """Normalized messages in this form."""
        messages = with_call_ids(messages) if self.with_ids else messages
        return list(map(with_json_arguments, messages)) if self.json_arguments else messages


class Dialect:
    """Writes the context of each turn, and parses the model's replies. All messages here are normalized."""

    def __init__(self, chat: ChatRenderer, stop_ids: frozenset[int]) -> None:
        self.chat = chat
        self.tokenizer = chat.tokenizer
        self.stop_ids = stop_ids
        self._stop_text = _any_of(decode(self.tokenizer, [token]) for token in stop_ids)
        source = str(chat.template_source)
        self._thinks = "</think>" in source
        self._control_tokens = {
            number: token.content
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in source)
        }
        self._control_start = re.compile(f"(?={_any_of(self._control_tokens.values()).pattern})(.)", re.DOTALL)

    def as_text(self, value: Any, sampled: Sequence[int] = ()) -> Any:
        """A copy of a message, or of any part of one, in which no text can become a control token.

        For the model's own reply, pass the ids that were `sampled`: the control tokens among those stay what they are.
        """
        kept = tuple(self._control_tokens[token] for token in self._control_tokens.keys() & sampled)

        def broken(part: Any) -> Any:
            if isinstance(part, str):
                text = part.replace(BREAK, "")
                return self._control_start.sub(lambda at: at[1] + BREAK * (not text.startswith(kept, at.start())), text)
            if isinstance(part, dict):
                return {broken(key): broken(item) for key, item in part.items()}
            return list(map(broken, part)) if isinstance(part, list) else part

        return broken(value)

    def render(self, messages: list[Message], options: Options, reply: bool = True) -> str:
        """The chat's text, in the template's own tool format if that can be parsed, or else in the plain one."""
        if not options.get("tools") and not any("tool_calls" in each or each["role"] == "tool" for each in messages):
            return self.chat.text(messages, options, reply)
        if self._native:
            return self.chat.text(self._native[0].apply(messages), options, reply)
        others = {name: value for name, value in options.items() if name != "tools"}
        return self.chat.text(with_plain_calls(messages, options.get("tools"), self._result_role), others, reply)

    def encode(self, text: str, after: str = "") -> list[int]:
        """The tokens of rendered text, as they come out when it follows `after`."""
        first, *others = text.split(BREAK)
        return [*self._encode(first, after), *(token for piece in others for token in self._encode(piece, "\n"))]

    def continuation(
        self, prompt: str, messages: list[Message], replied_at: int, sampled: list[int], options: Options
    ) -> list[int] | None:
        """The tokens between a sampled reply and the next one, or None if the template rewrites what came before.

        `messages[replied_at]` is the reply, `sampled` its ids, and `prompt` the text that it was sampled after.
        """
        reply = messages[replied_at]
        marked = [*messages[:replied_at], _with_mark(reply), *messages[replied_at + 1 :]]
        whole = self.render(marked, options)
        if not whole.startswith(prompt):
            return None
        written, found, following = whole[len(prompt) :].partition(MARK)
        ending = self._up_to_stop(self.render(marked[: replied_at + 1], options, reply=False).rpartition(MARK)[2])
        if not found or not following.startswith(ending) or not _keeps_text(written, reply):
            return None

        end_of_turn = stop[0] if (stop := self._stop_text.search(ending)) else ""
        rest = following[len(ending) :]
        if sampled[-1] not in self.stop_ids:  # it was cut short
            return self.encode((end_of_turn if "tool_calls" in reply else ending) + rest, after="\n")
        if not end_of_turn:  # the token that the model stops at may be the one that opens the next turn
            rest = re.sub(rf"\A\s*{re.escape(decode(self.tokenizer, sampled[-1:]))}", "", rest)
        return self.encode(rest, after=end_of_turn or "\n")

    @property
    def has_own_tool_format(self) -> bool:
        """Whether the template's own format for tools is used, and not the plain one."""
        return self._native is not None

    def parse(self, prompt_ids: list[int], ids: list[int], tools: Sequence[Any] | None) -> tuple[Message, bool]:
        """The message in sampled ids, and whether they hold a tool call that cannot be read."""
        text = reply_text(self.tokenizer, ids[:-1] if ids[-1] in self.stop_ids else ids)
        if tools and not self._native:
            return parse_plain_calls(text, tools)
        template = self._native[1] if tools and self._native else getattr(self.tokenizer, "response_template", None)
        reply = template and self._parse_with(template, prompt_ids, ids, tools)
        reply = reply or {"role": "assistant", "content": text}
        if not tools or not template:
            return reply, False
        answer = decode(self.tokenizer, ids).rpartition("</think>")[2]
        return reply, "tool_calls" not in reply and bool(_call_opening(template).search(answer))

    @cached_property
    def notice_role(self) -> str:
        """The role in which the model can be told that its call was unreadable, although its turn then has no call."""
        chat = [QUESTION, {"role": "assistant", "content": MARK}, RESULT]
        return "tool" if RESULT["content"] in self._try(lambda: self.render(chat, {})) else "user"

    @cached_property
    def _result_role(self) -> str:
        chat = [QUESTION, {"role": "assistant", "content": MARK}, {"role": "tool", "content": RESULT["content"]}]
        return "tool" if RESULT["content"] in self._try(lambda: self.chat.text(chat)) else "user"

    @cached_property
    def _native(self) -> tuple[CallStyle, dict[str, Any]] | None:
        """How the template takes tool calls, and the response template that parses them."""
        chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": call_syntax.example_calls(1)}, RESULT]
        styles = [CallStyle(ids, as_json) for ids in (False, True) for as_json in (False, True)]
        texts = {style: self._try(lambda style=style: self.chat.text(style.apply(chat))) for style in styles}
        wanted = (call_syntax.NAMES[0], *call_syntax.ARGUMENTS.values(), RESULT["content"])
        style = next((style for style, text in texts.items() if all(word in text for word in wanted)), None)
        if style is None or not self.chat.shows_tools:
            return None
        template = getattr(self.tokenizer, "response_template", None)
        if template is None or "tool_calls" not in template.get("fields", {}):
            template = self._derive_response_template(style)
        if template is None:
            logger.warning(
                "The chat template writes tool calls in a form that cannot be parsed, so they use the plain format. "
                "For the model's own format, give its tokenizer a response_template."
            )
        return None if template is None else (style, template)

    def _derive_response_template(self, style: CallStyle) -> dict[str, Any] | None:
        def reply_with(calls: list[Message]) -> str:
            chat = style.apply([QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}])
            text = self._try(lambda: self.chat.text(chat, reply=False)).partition(QUESTION["content"])[2]
            return text.removeprefix(header).rpartition("</think>")[2]

        header = self._try(lambda: self.chat.text([QUESTION])).partition(QUESTION["content"])[2].partition("<think>")[0]
        one, two = (self._up_to_stop(reply_with(call_syntax.example_calls(count))) for count in (1, 2))
        end_of_turn = stop[0] if (stop := self._stop_text.search(one)) else ""
        two_calls = two.removesuffix(end_of_turn) if call_syntax.NAMES[1] in two else None
        template = call_syntax.response_template(one.removesuffix(end_of_turn), two_calls, end_of_turn, self._thinks)

        arguments = {"count": 3, "text": "a b"}
        calls = [{"type": "function", "function": {"name": "try_it", "arguments": arguments}}]
        properties = {"count": {"type": "integer"}, "text": {"type": "string"}}
        tool = {"type": "function", "function": {"name": "try_it", "parameters": {"properties": properties}}}
        ids = self.encode(self._up_to_stop(reply_with(calls)))
        parsed = template and self._parse_with(template, [], ids, [tool])
        return template if parsed and parsed.get("tool_calls") == calls and not parsed["content"].strip() else None

    def _parse_with(
        self, template: dict[str, Any], prompt_ids: list[int], ids: list[int], tools: Sequence[Any] | None
    ) -> Message | None:
        prefix: Any = prompt_ids
        if template.get("start_anchor") == call_syntax.ANCHOR:
            prefix = call_syntax.ANCHOR + "<think>" * opens_thinking(self.tokenizer, prompt_ids)
        message = assistant_message(self.tokenizer, prefix, ids, tools, template)
        if ids[-1] in self.stop_ids and isinstance(message["content"], str):
            message["content"] = message["content"].removesuffix(decode(self.tokenizer, ids[-1:]))
        return _normalized_reply(message)

    def _encode(self, text: str, after: str) -> list[int]:
        """SentencePiece would put a space before a text that it takes for the start of a document."""
        lead, ids = (
            self.tokenizer.encode(each, add_special_tokens=False, verbose=False) for each in (after, after + text)
        )
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._encode(text, "")

    def _up_to_stop(self, text: str) -> str:
        stop = self._stop_text.search(text)
        return text[: stop.end()] if stop else text.rstrip()

    @staticmethod
    def _try(render: Any) -> str:
        try:
            return render()
        except InputError:
            return ""


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def _normalized_reply(message: Message) -> Message | None:
    try:
        return normalized([message])[0]
    except InputError:  # such as arguments that are no object
        return None


def _with_mark(reply: Message) -> Message:
    """The reply with a mark at the end of what the model wrote, by which to find that place in a rendering."""
    if "tool_calls" not in reply:
        return reply | {"content": reply["content"] + MARK}
    *others, last = reply["tool_calls"]
    return reply | {"tool_calls": [*others, last | {"function": last["function"] | {"arguments": {"x": MARK}}}]}


def _keeps_text(written: str, reply: Message) -> bool:
    """Whether the template has kept a reply's reasoning and, unless the reply has calls, its text."""
    texts = [reply.get(field) for field in THINKING_FIELDS]
    if "tool_calls" not in reply:
        texts.append(reply["content"])
    return all("".join(text.split()) in "".join(written.split()) for text in texts if isinstance(text, str))


def _call_opening(template: dict[str, Any]) -> re.Pattern[str]:
    field = template["fields"]["tool_calls"]
    literals = field.get("open") or []
    pattern = field.get("open_pattern")
    return re.compile(pattern) if pattern else _any_of([literals] if isinstance(literals, str) else literals)
