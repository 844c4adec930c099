"""Reads JSON and JSON Lines. People mix up the two extensions, so the content decides."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tandem.data.messages import is_chat
from tandem.data.objects import numbered, unwrap
from tandem.data.request import DataRequest
from tandem.data.rows import Record
from tandem.errors import InputError

_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have a byte-order mark each


def read_json(text: str, name: str, request: DataRequest) -> list[Record]:
    """The rows of an array, of an object that wraps them, or of values one after another."""
    records = list(_json_values(text, name))
    only = records[0][1] if len(records) == 1 else None
    if isinstance(only, list) and (_is_named_json(name) or not _is_chat(only, request)):
        return numbered(only, name)
    if isinstance(only, dict) and (wrapped := _wrapped_rows(only, name, request)):
        return numbered(*unwrap(wrapped, name, request))
    return records


def _is_named_json(name: str) -> bool:
    return name.lower().endswith((".json", ".json.gz"))


def _is_chat(items: list[Any], request: DataRequest) -> bool:
    """Rows may have a column `role` too, but messages have no prompt."""
    return is_chat(items) and bool(request.field.missing(items[0]))


def _json_values(text: str, name: str) -> Iterator[Record]:
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
    line, start, end = 1, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            fix = "Use an array of rows, or one row on each line."
            raise InputError(f"{name}: the JSON that starts on line {line} is not valid ({error}). {fix}") from None
        yield f"{name}, line {line}", value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values for a key, and two rows that have run together would become one."""
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value != values[key]:
            raise ValueError(f"an object has two values for {key!r}")
    return values


def _wrapped_rows(value: dict[str, Any], name: str, request: DataRequest) -> dict[str, Any]:
    """The splits or the columns in a file's only object. Empty if that object is itself a row."""
    lists = {key: item for key, item in value.items() if isinstance(item, list) and not _is_chat(item, request)}
    tables = [key for key, item in lists.items() if item and isinstance(item[0], dict)]
    if request.field.missing(value):
        return {key: item for key, item in value.items() if key in (*tables, *request.split_names)}
    if not request.field.missing(lists):
        return value
    index = next(iter(value.values()))  # pandas writes each column as an object whose keys are the row numbers
    if all(
        isinstance(item, dict) and list(item) == list(index) and "".join(item).isdecimal() for item in value.values()
    ):
        return {key: list(column.values()) for key, column in value.items()}
    if _is_named_json(name) and any(not request.field.missing(value[key][0]) for key in tables):
        raise InputError(f"{name}: its object has a prompt, and also wraps rows that have one. Save just the rows.")
    return {}
