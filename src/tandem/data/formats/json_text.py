"""JSON Lines and JSON. People mix up the two extensions, so the content decides."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from tandem.data.columns import cell
from tandem.data.formats.objects import numbered, unwrap
from tandem.data.messages import is_chat, looks_like_chat
from tandem.data.request import DataRequest
from tandem.data.table import MAX_NESTING, TOO_DEEP, Record, check_nesting
from tandem.errors import InputError

_CHUNK = 2**20  # characters read at a time, so that a large array is never in memory whole
_GAP = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a byte-order mark each
_GAP_IN_ARRAY = re.compile(r"\s*(,?)\s*")
_LIST_THEN_VALUE = re.compile(r'[^\n]*\][ \t]*\n[\s\ufeff]*[\[{"]')


def read_json(file: IO[str], name: str, request: DataRequest, has_lines: bool) -> Iterator[Record]:
    """The rows of an array, of values one after another, or of an object that wraps them.

    `has_lines` is whether the extension promises a row on each line.
    """
    head = file.read(_CHUNK)
    start = head.lstrip("\ufeff \t\n")
    # A bare chat on a line is a row, although it looks like an array of rows.
    bare_chats = _LIST_THEN_VALUE.match(start) or (has_lines and looks_like_chat(start) and "\n" not in start.strip())
    is_array = start.startswith("[") and not bare_chats
    records = _values(file, head.replace("[", " ", 1) if is_array else head, name, is_array)
    first = list(islice(records, 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        inner = _wrapped_rows(first[0][1], name, request, surely_a_row=is_array or has_lines)
        if inner is not None:
            return numbered(*unwrap(inner, name, request))
    return chain(first, records)


def _wrapped_rows(value: dict[str, Any], name: str, request: DataRequest, surely_a_row: bool) -> Any:
    """The splits or columns in a file's only object. None if that object is itself a row."""
    lists = {key: item for key, item in value.items() if isinstance(item, list) and not is_chat(item)}
    tables = {key: item for key, item in lists.items() if item and isinstance(item[0], dict)}
    if request.field.missing(value):
        return {key: item for key, item in value.items() if key in tables or _is_split(key, item, request)} or None
    if len(lists) == len(value):
        return value
    if _is_pandas_columns(value):
        return {key: list(column.values()) for key, column in value.items()}
    if surely_a_row:
        return None
    for key, item in tables.items():
        if not request.field.missing(item[0]):
            raise InputError(
                f"{name}: both the file's object and the objects in its {key!r} hold a prompt, so it is unclear "
                f"which are the rows. Save just the rows, as an array."
            )
    prompts = [cell(value, column) for column in request.field.columns]
    return value if all(isinstance(item, list) and not is_chat(item) for item in prompts) else None


def _is_split(key: str, item: Any, request: DataRequest) -> bool:
    return key in request.split_names and isinstance(item, (list, dict))


def _is_pandas_columns(value: dict[str, Any]) -> bool:
    """`DataFrame.to_json` writes each column as an object whose keys are the row numbers."""
    index = next(iter(value.values()))
    if not isinstance(index, dict) or not all(map(str.isdecimal, index)):
        return False
    return all(isinstance(column, dict) and list(column) == list(index) for column in value.values())


def _values(file: IO[str], text: str, name: str, is_array: bool) -> Iterator[Record]:
    """Each value with its line. `text` has been read from `file` already; of an array it lacks the opening bracket."""
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    position = 0  # where the last value ended
    line = 1  # of that position
    count = 0
    previous_line = 0
    while True:
        gap: Any = (_GAP_IN_ARRAY if is_array and count else _GAP).match(text, position)
        start = gap.end()
        first_line = line + text.count("\n", position, start)
        where = f"{name}, line {first_line}" + (f", row {count + 1}" if first_line == previous_line else "")
        try:
            if is_array and text.startswith("]", start):
                if (text[start + 1 :] + file.read(_CHUNK)).strip():
                    raise json.JSONDecodeError("Extra data after the array", text, _skip_gap(text, start + 1))
                return
            if is_array and count and not gap[1]:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, start)
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            may_be_cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if may_be_cut and not error.msg.startswith("Extra") and (more := file.read(_CHUNK + len(text) - position)):
                text = text[position:] + more
                position = 0
                continue
            if start == len(text) and not is_array:
                return
            error_line = line + text.count("\n", position, min(error.pos, len(text.rstrip())))
            row = f" in the row that starts on line {first_line}" if first_line < error_line else ""
            raise InputError(
                f"{name}, line {error_line}: not valid JSON ({error.msg.removesuffix(' at')}){row}. "
                "Use an array of rows, or one row on each line."
            ) from None
        except RecursionError:
            raise InputError(f"{where}: {TOO_DEEP}") from None
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        except ValueError:
            raise InputError(f"{where}: a number has too many digits. Put it in quotes.") from None
        if end - start > 2 * MAX_NESTING and text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
            check_nesting(value, where)
        yield where, value
        line = first_line + text.count("\n", start, end)
        previous_line = first_line
        position = end
        count += 1


def _skip_gap(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values for a key, and two rows that have run together would become one."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise InputError(f"an object has two values for {key!r}. Remove one.")
    return values
