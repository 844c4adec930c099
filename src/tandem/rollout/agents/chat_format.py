"""How one model's chats are written as tokens and read back, tool calls included."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tandem.data import ChatRenderer
from tandem.data.messages import image_parts, images_of
from tandem.data.replies import Reply, read_reply
from tandem.errors import InputError
from tandem.model.loading import decode
from tandem.rewards.text import THINKING_FIELDS
from tandem.rollout.agents.call_formats import CALL_FORMATS, THINKING_OPENERS, Fields, response_template
from tandem.rollout.agents.messages import normalized, with_call_ids, with_images_after_results, with_json_arguments
from tandem.rollout.agents.plain_calls import parse_plain_calls, with_listing, with_plain_calls
from tandem.rollout.agents.tools import names_in
from tandem.types import ImageFile, Message

logger = logging.getLogger(__name__)

Options = Mapping[str, Any]  # arguments for the chat template, among them `tools`
Expand = Callable[[str, Sequence[ImageFile]], str]

BREAK = "\ufdd0"  # a character that Unicode reserves for a program's own use. Text is tokenized in pieces between them.
MARK = "qxendxq"
PIECE_CHARS = 2**16  # a tokenizer takes some hundred bytes of memory for each
RECENT_REPLIES = 4  # of a long chat, which are rendered to find what a turn adds

# An exchange with which to find out what a chat template can do.
PROPERTIES = {"count": {"type": "integer"}, "text": {"type": "string"}}
TOOL = {"type": "function", "function": {"name": "qxtool", "parameters": {"properties": PROPERTIES}}}
CALLS = [{"type": "function", "function": {"name": "qxtool", "arguments": {"count": 3, "text": " qx text "}}}]
QUESTION: Message = {"role": "user", "content": "qxquestion"}
ANSWER: Message = {"role": "assistant", "content": "qxanswer"}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULT: Message = {"role": "tool", "name": "qxtool", "content": "qxresult"}


@dataclass(frozen=True)
class CallStyle:
    """The form in which a chat template takes tool calls."""

    with_ids: bool
    json_arguments: bool

    def apply(self, messages: list[Message]) -> list[Message]:
        """Bring normalized messages to this form."""
        messages = with_call_ids(messages) if self.with_ids else messages
        return list(map(with_json_arguments, messages)) if self.json_arguments else messages


class ChatFormat:
    """Writes the context of each turn, and parses the model's replies. All messages here are normalized."""

    def __init__(self, chat: ChatRenderer, stop_ids: frozenset[int], expand: Expand = lambda text, _: text) -> None:
        """`expand` gives the images of a rendered text their placeholders."""
        self.expand = expand
        self.chat = chat
        self.tokenizer = chat.tokenizer
        self.stop_ids = stop_ids
        self._stop_text = _any_of(decode(self.tokenizer, [token]) for token in stop_ids)
        self._control_tokens = {
            number: token.content
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in str(chat.template_source))
        }
        self._control_start = re.compile(f"(?={_any_of(self._control_tokens.values()).pattern})(.)", re.DOTALL)
        self._shown: dict[str, Any] = {}

    def as_text(self, value: Any, sampled: Sequence[int] = ()) -> Any:
        """Copy a message, or any part of one, so that none of its text can become a control token.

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
        """Write a chat, in the template's own tool format if that can be parsed, or else in the plain one."""
        tools = options.get("tools")
        if not tools and not any("tool_calls" in each or each["role"] == "tool" for each in messages):
            return self.chat.text(messages, options, reply)
        if self._native:
            if not self.chat.shows_tools:
                messages = with_listing(messages, tools, "The tools:")
            elif tools:
                options = {**options, "tools": list(map(self._as_shown, tools))}
            if image_parts(messages) and not self._shows_images_in_results:
                messages = with_images_after_results(messages)
            return self.chat.text(self._native[0].apply(messages), options, reply)
        others = {name: value for name, value in options.items() if name != "tools"}
        return self.chat.text(with_plain_calls(messages, tools, self._result_role), others, reply)

    def encode(self, text: str, after: str = "") -> list[int]:
        """Tokenize rendered text, as it comes out when it follows `after`."""
        first, *others = text.split(BREAK)
        return [*self._encode(first, after), *(token for piece in others for token in self._encode(piece, "\n"))]

    def is_far_longer(self, text: str, tokens: float) -> bool:
        """Whether a huge text has over twice that many tokens. It reads no more of it than it must."""
        counted = 0
        for start in range(0, len(text) - PIECE_CHARS, PIECE_CHARS):
            counted += len(self.encode(text[start : start + PIECE_CHARS]))
            if counted > 2 * tokens:
                return True
        return False

    def continuation(
        self, messages: list[Message], replied_at: int, sampled: list[int], options: Options
    ) -> list[int] | None:
        """Return the tokens between a sampled reply and the next one, or None if the template rewrites the history.

        `messages[replied_at]` is the reply, and `sampled` its ids.
        """
        before, following = messages[:replied_at], messages[replied_at:]
        if (abridged := _abridged(before, following)) and self._may_abridge:
            before = abridged
        return self._continuation(before, following, sampled, options)

    @property
    def has_own_tool_format(self) -> bool:
        """Whether the template's own format for tools is used, and not the plain one."""
        return self._native is not None

    def parse(self, context: list[int], ids: list[int], tools: Sequence[Any] | None) -> Reply:
        """Read a reply in a chat, whose message will be rendered again in the next turn."""
        template = self._native[1] if tools and self._native else None
        reply = read_reply(self.tokenizer, context, ids, tools, template)
        stop = decode(self.tokenizer, ids[-1:]) if ids[-1] in self.stop_ids else ""
        if tools and not template:
            reply.message, reply.has_unreadable_call = parse_plain_calls(reply.text.removesuffix(stop), tools)
            return reply
        try:
            (reply.message,) = normalized([reply.message])
        except InputError:  # such as arguments that are no object
            reply.message = {"role": "assistant", "content": reply.text}
        reply.message["content"] = reply.message["content"].removesuffix(stop)
        if template and "tool_calls" not in reply.message:
            answer = decode(self.tokenizer, ids).rpartition("</think>")[2]
            reply.has_unreadable_call = _opens_call(template, answer)
        return reply

    @cached_property
    def notice_role(self) -> str:
        """The role in which the model can be told that its call was unreadable, although its turn then has no call."""
        with suppress(InputError):
            if RESULT["content"] in self.render([QUESTION, ANSWER, RESULT], {}):
                return "tool"
        return "user"

    def _continuation(
        self, before: list[Message], following: list[Message], sampled: list[int], options: Options
    ) -> list[int] | None:
        reply, *added = following
        prompt = self.render(before, options)
        marked = [*before, _with_mark(reply)]
        whole = self.render([*marked, *added], options)
        if not whole.startswith(prompt):
            return None
        written, found, rest = whole[len(prompt) :].partition(MARK)
        ending = self._up_to_stop(self.render(marked, options, reply=False).rpartition(MARK)[2])
        if not found or not rest.startswith(ending) or not _keeps_text(written, reply):
            return None

        end_of_turn = stop[0] if (stop := self._stop_text.search(ending)) else ""
        rest = self.expand(rest[len(ending) :], images_of(added))
        if sampled[-1] not in self.stop_ids:  # it was cut short
            return self.encode((end_of_turn if "tool_calls" in reply else ending) + rest, after="\n")
        if not end_of_turn:  # the token that the model stops at may be the one that opens the next turn
            rest = re.sub(rf"\A\s*{re.escape(decode(self.tokenizer, sampled[-1:]))}", "", rest)
        return self.encode(rest, after=end_of_turn or "\n")

    def _as_shown(self, tool: Any) -> Any:
        """Put a tool's schema into its description if the template would lose part of it, or refuse it."""
        key = repr(tool)
        if key not in self._shown:
            function = tool.get("function", tool)
            schema = function.get("parameters") or {}
            description = f"{function.get('description') or ''} Its arguments: {json.dumps(schema, ensure_ascii=False)}"
            described = function | {"description": description.strip()}
            bare = described | {"parameters": {"type": "object", "properties": {}}}
            forms = [tool, *({"type": "function", "function": each} for each in (described, bare))]
            texts = (self._text_or_nothing([QUESTION], {"tools": [form]}) for form in forms)
            words = [function["name"], *(word for word in names_in(schema) if re.fullmatch(r"[\w-]+", word, re.ASCII))]
            shown = (form for form, text in zip(forms, texts, strict=True) if all(word in text for word in words))
            self._shown[key] = next(shown, tool)
        return self._shown[key]

    @cached_property
    def _may_abridge(self) -> bool:
        """Whether a turn adds the same without the chat's middle. Not so if the template numbers the turns."""
        thought = dict.fromkeys(THINKING_FIELDS, "qxthought")
        for step in ([ANSWER, QUESTION], [CALL, RESULT], [ANSWER | thought, QUESTION], [CALL | thought, RESULT]):
            before = [QUESTION, *step * 8 * RECENT_REPLIES]
            with suppress(InputError):
                whole, short = (self._continuation(each, step, [-1], {}) for each in (before, _abridged(before, step)))
                if whole != short:
                    return False
        return True

    @cached_property
    def _shows_images_in_results(self) -> bool:
        assert self._native
        parts = [{"type": "text", "text": RESULT["content"]}, {"type": "image"}]
        chats = (self._native[0].apply([QUESTION, CALL, result]) for result in (RESULT, RESULT | {"content": parts}))
        without, with_image = map(self._text_or_nothing, chats)
        return len(with_image) > len(without)

    @cached_property
    def _result_role(self) -> str:
        chat = [QUESTION, ANSWER, {"role": "tool", "content": RESULT["content"]}]
        return "tool" if RESULT["content"] in self._text_or_nothing(chat) else "user"

    @cached_property
    def _native(self) -> tuple[CallStyle, dict[str, Any]] | None:
        """How the template takes tool calls, and the response template that parses them."""
        styles = [CallStyle(ids, as_json) for ids in (False, True) for as_json in (False, True)]
        texts = {style: self._text_or_nothing(style.apply([QUESTION, CALL, RESULT])) for style in styles}
        style = next((style for style, text in texts.items() if re.search("(?s)qx text.*qxresult", text)), None)
        if style is None:
            return None
        own = getattr(self.tokenizer, "response_template", None) or {"fields": {}}
        known = self._known_format(style)
        if "tool_calls" in own["fields"]:  # the known field keeps the white space in arguments, which some others strip
            calls = {"tool_calls": known["fields"]["tool_calls"]} if known else {}
            return style, own | {"fields": own["fields"] | calls}
        if known is None and self.chat.shows_tools:
            logger.warning(
                "The chat template writes tool calls in an unknown form, so they use the plain format. "
                "For the model's own format, give its tokenizer a response_template."
            )
        return None if known is None else (style, known)

    def _known_format(self, style: CallStyle) -> dict[str, Any] | None:
        """Find the family whose response template reads a call back as the chat template has written it."""
        header = self._text_or_nothing([QUESTION]).partition(QUESTION["content"])[2]
        text = self._text_or_nothing(style.apply([QUESTION, CALL]), reply=False).partition(QUESTION["content"])[2]
        text = text.removeprefix(re.split(THINKING_OPENERS, header)[0]).rpartition("</think>")[2]
        ids = self.encode(self._up_to_stop(text))
        for template in map(self._response_template, CALL_FORMATS.values()):
            message = read_reply(self.tokenizer, [], ids, [TOOL], template).message
            if message.get("tool_calls") == CALLS and not message["content"].strip():
                return template
        return None

    def _response_template(self, fields: Fields) -> dict[str, Any]:
        return response_template(fields, self._stop_text.pattern, "</think>" in str(self.chat.template_source))

    def _encode(self, text: str, after: str) -> list[int]:
        """SentencePiece would put a space before a text that it takes for the start of a document."""
        lead, ids = (
            self.tokenizer.encode(each, add_special_tokens=False, verbose=False) for each in (after, after + text)
        )
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._encode(text, "")

    def _up_to_stop(self, text: str) -> str:
        stop = self._stop_text.search(text)
        return text[: stop.end()] if stop else text.rstrip()

    def _text_or_nothing(self, messages: list[Message], options: Options | None = None, reply: bool = True) -> str:
        try:
            return self.chat.text(messages, options, reply)
        except InputError:
            return ""


def _abridged(before: list[Message], following: list[Message]) -> list[Message]:
    """Leave out the middle of a long chat, so that a turn's cost does not grow with it. Empty if all is needed.

    A role that has not spoken lately may rewrite the history far back, as the user does after many tool calls.
    """
    replies = [place for place, message in enumerate(before) if message["role"] == "assistant"]
    recent = before[replies[-RECENT_REPLIES] :] if len(replies) > RECENT_REPLIES else []
    is_enough = {message["role"] for message in following} <= {message["role"] for message in recent}
    return [*before[: replies[0]], *recent] if is_enough else []


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def _with_mark(reply: Message) -> Message:
    """Put a mark at the end of what the model wrote, by which to find that place in a rendering."""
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


def _opens_call(template: dict[str, Any], text: str) -> bool:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return bool(load_response_template(template).fields["tool_calls"].open_re.search(text))
