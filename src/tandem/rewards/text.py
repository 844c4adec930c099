"""Reads the text inside completions and gold answers."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tandem.types import Message

Reply = str | list[Message]  # one completion, as a reward gets it

THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # where response templates put the thinking
THINKING_OPENS = re.compile(r"<think(?:ing)?>|\[THINK\]")
THINKING_CLOSES = re.compile(r"</think(?:ing)?>|\[/THINK\]")
GOLD_FIELDS = ("ground_truth", "answer", "value")  # of a gold answer that is a record, such as verl's `reward_model`
QUOTED_LIST = re.compile(r"""\[\s*(?:(?:"[^"]*"|'[^']*')\s*,?\s*)+\]""")


def text_of(completion: Reply) -> str:
    """Return a completion's text. For a list of messages, that is the text of the assistant's last one."""
    if isinstance(completion, str):
        return completion
    # What a tool returned is not the model's answer.
    message = next((one for one in reversed(completion) if one.get("role", "assistant") == "assistant"), {})
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or "" for part in content)
    thinking = next((message[field] for field in THINKING_FIELDS if message.get(field) is not None), None)
    return content if thinking is None else f"<think>{thinking}</think>{content}"


def conclusion(text: str) -> str:
    """Return what follows the thinking or, where that has `<answer>` tags, what the last pair holds.

    It is empty if the thinking never ends, because a guess along the way is no answer.
    """
    text = THINKING_CLOSES.split(text)[-1]
    if THINKING_OPENS.search(text):
        return ""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text.strip()


def gold_values(cell: Any) -> list[Any]:
    """List the values in a cell of gold answers, which may be a list, an array or a record, without missing ones."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return gold_values(next((cell[field] for field in GOLD_FIELDS if field in cell), None))
    if isinstance(cell, list | tuple):
        return [value for item in cell for value in gold_values(item)]
    return [cell] if gold_text(cell) else []


def gold_text(value: Any) -> str:
    """Write one gold value as a person would. A missing one gives empty text."""
    if isinstance(value, float):
        # A spreadsheet turns 18 into 18.0, and Python writes 0.00001 with an exponent.
        return format(Decimal(str(value)).normalize(), "f") if math.isfinite(value) else ""
    return "" if value is None else str(value).strip()


def gold_formula(cell: Any) -> str:
    """Join a cell of gold answers into one text for `math_answer`. A list holds the parts of one answer."""
    if isinstance(cell, list | tuple) and len(cell) > 1 and not any(isinstance(item, str) for item in cell):
        return f"[{', '.join(map(gold_formula, cell))}]"  # numbers keep their order
    texts = []
    for text in map(gold_text, gold_values(cell)):
        texts += _quoted_items(text) if QUOTED_LIST.fullmatch(text) else [text]
    return ", ".join(texts)


def _quoted_items(text: str) -> list[str]:
    # Not by JSON's rules, to which the \f of a hand-written \frac is a form feed.
    return [item[1:-1].replace("\\\\", "\\") for item in re.findall(r""""[^"]*"|'[^']*'""", text)]


def spells(text: str, value: Any) -> bool:
    """Whether the text is how JSON may write a gold value that is true, false or a float: `true`, `7.50`."""
    if isinstance(value, bool | float):
        with suppress(ValueError, RecursionError):
            read = json.loads(text)
            return isinstance(read, bool) == isinstance(value, bool) and read == value
    return False


def field_of(cell: Any, path: list[str]) -> Any:
    """Return the value at a path of keys inside a cell, or None where there is none."""
    for key in path:
        cell = cell.get(key) if isinstance(cell, Mapping) else None
    return cell
