"""CSV and TSV. Cells stay text, except that a prompt may be a list of chat messages."""

import ast
import csv
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from tandem.data.columns import plain
from tandem.data.content import CHAT_START, PromptField
from tandem.data.request import Request
from tandem.data.tables import Record, SpooledTable, Table
from tandem.errors import InputError

_HEADER_LINES = 50  # how far down the header may be
_TOTALS = ("total", "totals", "total:", "grand total")
_QUOTE = 'Put a cell that holds a separator, quote or line break in double quotes, and write " inside it as "".'


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read_csv(lines: Iterator[str], name: str, request: Request, separator: str = ",") -> Table:
    csv.field_size_limit(2**31 - 1)  # the default refuses a prompt of over 128 KiB
    head = list(islice(lines, _HEADER_LINES))
    header = _find_header(head, separator, request.field)
    if header is None:
        return SpooledTable(name, [], request.field)
    named = [column for column in header.names if column]
    where = f"{name}, line {header.line}"
    request.field.require(named, where)
    for column in named:
        if named.count(column) > 1:
            raise InputError(f"{where}: two columns are named {column!r}. Rename one.")

    # Spaces belong to the cells, unless the header and the rows alike are padded with them.
    sample = [line.rstrip("\n") for line in head[header.line - 1 :] if line.strip()]
    lines = chain(head[header.line :], lines)
    if all(line.endswith(" ") for line in sample):
        lines = (line.rstrip(" \n") + "\n" for line in lines)
    padded = all(0 < line.count(header.separator + " ") >= len(header.names) - 1 for line in sample[:2])
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
    chat_columns = [] if request.config.prompt_template else [c for c in named if not request.field.missing([c])]
    return SpooledTable(name, _records(reader, header, chat_columns, name), request.field)


def _find_header(head: list[str], usual: str, field: PromptField) -> _Header | None:
    """The first line that names the prompt's columns. Failing that the likeliest line, to list in the error."""
    candidates = [
        _Header(number, separator, [cell.strip() for cell in cells])
        for number, line in enumerate(head, 1)
        if line.strip()
        for separator in dict.fromkeys(usual + ",;\t|")
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    matches = [header for header in candidates if not field.missing(header.names)]
    if matches:  # a title may consist of a column's name, so a line with several names goes first
        return max(matches, key=lambda header: sum(map(bool, header.names)) > 1)
    return max(candidates, key=lambda header: _count_names(header.names), default=None)


def _count_names(cells: list[str]) -> int:
    return sum(map(bool, cells)) if all(not cell or plain(cell).isidentifier() for cell in cells) else 0


def _records(reader: Any, header: _Header, chat_columns: list[str], name: str) -> Iterator[Record]:
    names = header.names
    width = max(index for index, column in enumerate(names) if column) + 1
    number = header.line + 1  # where the row being read starts
    last: tuple[int, list[str]] = (0, [""])
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != names:  # files joined with `cat` repeat the header
                if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                    raise csv.Error(f"cells in this row: {len(cells)}, in the header: {width}")
                row: dict[str, Any] = dict(zip(names, cells, strict=False))
                row.pop("", None)  # a column without a name, such as the index that pandas writes
                for column in chat_columns:
                    if CHAT_START.match(row[column]):
                        row[column] = _parse_chat(row[column], f"{name}, line {number}")
                yield number, row
                last = number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: {error}. {_QUOTE}") from None
    if last[1][0].strip().lower() in _TOTALS:
        raise InputError(
            f"{name}, line {last[0]}: this looks like a row of totals. Remove it, or move it up if it is data."
        )


def _parse_chat(text: str, where: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())  # pandas writes Python's notation
        except (ValueError, SyntaxError, TypeError):
            raise InputError(
                f"{where}: the chat messages are not valid JSON ({error.msg}). Correct the cell."
            ) from None
