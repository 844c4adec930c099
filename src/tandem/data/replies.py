"""Turns sampled token ids into the text and the assistant message that rewards and agents get."""

import re
from collections.abc import Sequence
from typing import Any

from tandem.data.content import template_options
from tandem.model.loading import decode
from tandem.types import Episode, Message, Prompt, Turn

# Part of what the model says, although some tokenizers make special tokens of them.
TAG = re.compile(r"</?(?:think|thinking|answer)>|\[/?THINK\]|<\|(?:begin|end)_of_box\|>")
OPENS_THINKING = re.compile(r"(?:<think>|<thinking>|\[THINK\])\s*\Z")
TAIL_TOKENS = 16  # of a prompt; enough for a tag that is spelled in bytes


def single_answer(tokenizer: Any, prompt: Prompt, turn: Turn) -> Episode:
    """Make the episode whose only turn is this reply to the prompt."""
    episode = Episode(prompt, [turn], turn.finish_reason, reply_text(tokenizer, turn.ids))
    episode.starts_in_thinking = opens_thinking(tokenizer, prompt.ids)
    if not isinstance(prompt.content, str):
        tools = template_options(prompt.columns).get("tools")
        episode.messages = [assistant_message(tokenizer, prompt.ids, turn.ids, tools)]
    return episode


def opens_thinking(tokenizer: Any, prompt_ids: list[int]) -> bool:
    """Whether the chat template has begun the reply's thinking for the model."""
    return bool(OPENS_THINKING.search(decode(tokenizer, prompt_ids[-TAIL_TOKENS:])))


def reply_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of sampled ids, without special tokens other than think and answer tags."""
    if not TAG.search(decode(tokenizer, list(ids))):
        return decode(tokenizer, list(ids), skip_special_tokens=True)
    added = tokenizer.added_tokens_decoder
    hidden = {token for token in added.keys() & ids if added[token].special and not TAG.fullmatch(added[token].content)}
    return decode(tokenizer, [token for token in ids if token not in hidden])


def assistant_message(
    tokenizer: Any,
    prompt: Sequence[int] | str,
    ids: Sequence[int],
    tools: Sequence[Any] | None = None,
    template: Any = None,
) -> Message:
    """The assistant's message in these sampled ids, as TRL gives it to rewards.

    The response `template`, by default the tokenizer's, moves thinking and tool calls to fields of their own, and
    casts a call's arguments by the schemas in `tools`. Without one, or if the reply does not parse, all is `content`.
    """
    template = template or getattr(tokenizer, "response_template", None)
    if template is not None and ids:
        try:
            prefix = prompt if isinstance(prompt, str) else list(prompt)
            parsed = tokenizer.parse_response(list(ids), template, prefix=prefix, tools=list(tools) if tools else None)
            return _completed(parsed, tokenizer)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass  # a model may write anything, such as half a tool call
    return {"role": "assistant", "content": reply_text(tokenizer, ids)}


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
