"""The text inside completions and gold answers."""

import math
from decimal import Decimal
from typing import Any

from tandem.types import Message

Completion = str | list[Message]


def text_of(completion: Completion) -> str:
    """A completion's text, which for a message list is the last message's."""
    if isinstance(completion, str):
        return completion
    message = completion[-1] if completion else {}
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text", "") for part in content)
    # TRL moves the thinking into a field of its own where the tokenizer knows how.
    thinking = message.get("reasoning_content")
    return f"<think>{thinking}</think>{content}" if thinking else content


def conclusion(text: str) -> str:
    """What follows the thinking or, where that has `<answer>` tags, what the last pair holds."""
    text = text.rpartition("</think>")[2]
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text.strip()


def gold_text(cell: Any) -> str:
    """A gold answer as a person would write it; empty for a missing one."""
    if isinstance(cell, float):
        # A spreadsheet turns 18 into 18.0, and Python writes 0.00001 with an exponent.
        return format(Decimal(str(cell)).normalize(), "f") if math.isfinite(cell) else ""
    return "" if cell is None else str(cell).strip()
