"""Works out from a chat template how its model writes a tool call, as a response template for transformers' parser.

Few tokenizers bring a response template. But a template that can render a call shows the syntax, so two known calls
are rendered, and the text around their names and arguments becomes the parser's patterns.
"""

import itertools
import json
import re
from typing import Any

from tandem.types import Message

ANCHOR = "REPLY:"  # what the parser is told that a reply comes after
NAMES = ("qxfirst", "qxsecond")
ARGUMENTS = {"qxa": "qxone", "qxb": "qxtwo"}

_ATOM = re.compile(r"</?[^<>\s]+>|\[/?[A-Z_]+\]|\w+|\S")  # a tag, a word or a sign; white space may vary between them
_JSON_ARGUMENTS = re.compile(r'\{\s*"qxa":\s*"qxone",\s*"qxb":\s*"qxtwo"\s*\}')
_PAIRS = re.compile("(.*?)qxa(.*?)qxone(.*?)qxb.*?qxtwo", re.DOTALL)
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def example_calls(count: int) -> list[Message]:
    """The tool calls whose rendering `response_template` takes."""
    return [{"type": "function", "function": {"name": name, "arguments": dict(ARGUMENTS)}} for name in NAMES[:count]]


def response_template(one_call: str, two_calls: str | None, end_of_turn: str, thinks: bool) -> dict[str, Any] | None:
    """The template that parses replies like these; None if they are in no form that is known here.

    They are the model's part of a turn with one and with two of the `example_calls`, without its `end_of_turn`.
    """
    before, found, rest = one_call.partition(NAMES[0])
    last = _JSON_ARGUMENTS.search(rest) or _PAIRS.search(rest)
    if not found or not last:
        return None
    opening = _ATOM.findall(before)
    closing = _ATOM.findall(rest[last.end() :])
    wrappers: list[str] = []  # what stands once around all the calls
    if two_calls and (second := last.re.search(two_calls.partition(NAMES[0])[2])):
        between = _ATOM.findall(second.string[second.end() :].partition(NAMES[1])[0])
        own_closing = _common_start(closing, between)
        own_opening = _common_start(opening[::-1], between[::-1])[::-1]
        wrappers = [_pattern(opening[: len(opening) - len(own_opening)]), _pattern(closing[len(own_closing) :])]
        opening, closing = own_opening, own_closing

    field = _json_field(opening, rest[: last.start()], closing) if last.re is _JSON_ARGUMENTS else None
    field = field or _pairs_field(opening, last, closing)
    if field is None:
        return None
    if not re.search(r"[A-Za-z]{2}", field["close_pattern"].replace(r"\s*", "")):  # such as a brace alone
        field["close_pattern"] += rf"\s*{re.escape(end_of_turn)}"
    if wrappers and wrappers[0]:
        field["open_pattern"] = rf"(?:{wrappers[0]}\s*)?{field['open_pattern']}"
    if wrappers and wrappers[1]:
        field["close_pattern"] += rf"(?:\s*{wrappers[1]})?"
    field |= {"open_pattern": rf"\n?{field['open_pattern']}", "close_pattern": rf"{field['close_pattern']}\s*"}

    fields = {"tool_calls": field | {"repeats": True}}
    fields["content"] = {"content": "text", "content_args": {"strip": False}}
    if end_of_turn:
        fields["content"]["close"] = end_of_turn
    if thinks:
        fields["reasoning_content"] = {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"}
    return {"defaults": {"role": "assistant"}, "start_anchor": ANCHOR, "fields": fields}


def _json_field(opening: list[str], middle: str, closing: list[str]) -> dict[str, Any]:
    """The arguments are a JSON object, alone or inside one that also has the name."""
    whole = "".join(opening[-6:]) + "name" + middle + "{}" + "".join(closing[:1])
    if len(opening) > 6 and len(closing) > 1 and _json_or_none(whole) == {"name": "name", "arguments": {}}:
        return {
            "open_pattern": _pattern(opening[:-6]),
            "close_pattern": _pattern(closing[1:]),
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        }
    return {
        "open_pattern": rf"{_pattern(opening)}\s*{_NAME}\s*{_pattern(_ATOM.findall(middle))}",
        "close_pattern": _pattern(closing),
        "content": "json",
        "transform": _NAMED,
    }


def _pairs_field(opening: list[str], pairs: re.Match[str], closing: list[str]) -> dict[str, Any] | None:
    """Each argument's name and value stand between tags."""
    if pairs.re is not _PAIRS:
        return None
    first, after_key, between = map(_ATOM.findall, pairs.groups())
    after_value = _common_start(between, closing)
    before_key = between[len(after_value) :]
    if not (after_value and before_key and after_key):
        return None
    key = rf"{_pattern(before_key)}\s*(?P<key>[\w.-]+)\s*{_pattern(after_key)}"
    return {
        "open_pattern": rf"{_pattern(opening)}\s*{_NAME}\s*{_pattern(first[: len(first) - len(before_key)])}",
        "close_pattern": _pattern(closing[len(after_value) :]),
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": rf"{key}\s*(?P<value>.*?)\s*{_pattern(after_value)}",
            "value_parser": {"name": "text"},
        },
        "transform": _NAMED,
    }


def _common_start(first: list[str], second: list[str]) -> list[str]:
    return [atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _pattern(atoms: list[str]) -> str:
    return r"\s*".join(map(re.escape, atoms))


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
