"""JSON Lines and JSON. People mix up the two extensions, so the content decides."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json  # about three times as fast as `json` on short lines

from tandem.data.content import CHAT_START, is_chat
from tandem.data.formats.objects import read_object
from tandem.data.request import Request
from tandem.data.tables import Record, SpooledTable, Table
from tandem.errors import InputError

_SPACE = re.compile(r"\s*")


def read_json(lines: Iterator[str], name: str, request: Request) -> Table:
    head: list[str] = []
    filled: list[str] = []
    while len(filled) < 2 and (line := next(lines, None)) is not None:
        head.append(line)
        if not line.isspace() and line:
            filled.append(line)
    lines = chain(head, lines)
    # A lone chat is a row, although it looks like an array of rows.
    lone_chat = len(filled) == 1 and ".jsonl" in name.lower() and CHAT_START.match(filled[0])
    if lone_chat or (len(filled) == 2 and _is_whole(filled[0])):
        return SpooledTable(name, _one_per_line(lines, name), request.field)

    records = _Document("".join(lines), name).records()
    first = list(islice(records, 2))
    if len(first) == 1 and (inner := _wrapped_rows(first[0][1], request)) is not None:
        return read_object(inner, name, request)
    return SpooledTable(name, chain(first, records), request.field)


def _is_whole(line: str) -> bool:
    try:
        from_json(line)
    except ValueError:
        return False
    return True


def _one_per_line(lines: Iterator[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            try:
                yield number, from_json(line)
            except ValueError as error:
                cause = str(error).partition(" at line ")[0]
                raise InputError(
                    f"{name}, line {number}: not valid JSON ({cause}). Put one row on each line."
                ) from None


def _wrapped_rows(value: Any, request: Request) -> Any:
    """The rows inside a file's only object, as splits, `{"data": [...]}` or columns. None if it is itself a row."""
    if not isinstance(value, dict):
        return None
    lists = {key: item for key, item in value.items() if isinstance(item, list) and not is_chat(item)}
    if request.field.missing(value):
        return {key: item for key, item in lists.items() if item and isinstance(item[0], dict)} or None
    return value if len(lists) == len(value) else None


class _Document:
    """An array of rows, or rows one after another. Parsed a row at a time, to know the line of each."""

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._decoder = json.JSONDecoder()
        self._position = self._counted = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        try:
            if self._take("["):
                while not self._take("]"):
                    yield self._value()
                    if not self._take(",") and self._peek() != "]":
                        raise json.JSONDecodeError("Expecting ',' or ']'", self._text, self._position)
                if self._peek():
                    raise json.JSONDecodeError("Extra data after the array", self._text, self._position)
            while self._peek():
                yield self._value()
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self._name}, line {error.lineno}: not valid JSON ({error.msg}, column {error.colno}). "
                "Use an array of rows, or one row on each line."
            ) from None

    def _peek(self) -> str:
        if space := _SPACE.match(self._text, self._position):
            self._position = space.end()
        return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _value(self) -> Record:
        self._line += self._text.count("\n", self._counted, self._position)
        self._counted = self._position
        value, self._position = self._decoder.raw_decode(self._text, self._position)
        return self._line, value
