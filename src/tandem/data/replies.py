"""Turns sampled token ids into the text and the assistant message that rewards and agents get."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tandem.model.loading import decode
from tandem.types import Message

# Part of what the model says, although some tokenizers make special tokens of them.
TAG = re.compile(r"</?(?:think|thinking|answer)>|\[/?THINK\]|<\|(?:begin|end)_of_box\|>")
OPENS_THINKING = re.compile(r"(?:<think>|<thinking>|\[THINK\])\s*\Z")
TAIL_TOKENS = 16  # of a prompt; enough for a tag that is spelled in bytes


@dataclass
class Reply:
    """What the model has said in one turn."""

    text: str  # without special tokens, other than think and answer tags
    message: Message  # as TRL gives it to rewards
    starts_in_thinking: bool  # the chat template has begun the thinking, so the text lacks its opening tag
    has_unreadable_call: bool = False


def read_reply(
    tokenizer: Any, context: list[int], ids: list[int], tools: Sequence[Any] | None = None, template: Any = None
) -> Reply:
    """Parse the ids that were sampled after `context`, of which the end is enough.

    The response `template`, by default the tokenizer's, moves thinking and tool calls to fields of their own, and
    casts a call's arguments by the schemas in `tools`. Without one, or if the reply does not parse, all is `content`.
    """
    text = _text_of(tokenizer, ids)
    message = {"role": "assistant", "content": text}
    template = template or getattr(tokenizer, "response_template", None)
    if template is not None and ids:
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):  # such as half a tool call
            parsed = tokenizer.parse_response(ids, template, prefix=context, tools=list(tools) if tools else None)
            message = _completed(parsed, tokenizer)
    return Reply(text, message, bool(OPENS_THINKING.search(decode(tokenizer, context[-TAIL_TOKENS:]))))


def _text_of(tokenizer: Any, ids: list[int]) -> str:
    if not TAG.search(decode(tokenizer, ids)):
        return decode(tokenizer, ids, skip_special_tokens=True)
    added = tokenizer.added_tokens_decoder
    hidden = {token for token in added.keys() & ids if added[token].special and not TAG.fullmatch(added[token].content)}
    return decode(tokenizer, [token for token in ids if token not in hidden])


def _completed(parsed: Message, tokenizer: Any) -> Message:
    message: Message = {"role": "assistant", **parsed}
    content = message.get("content") or ""
    message["content"] = content.removesuffix(tokenizer.eos_token or "") if isinstance(content, str) else content
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        if not isinstance(function["name"], str):
            raise ValueError("a tool call has no name")
        if function.get("arguments") is None:
            function["arguments"] = {}
    return message
