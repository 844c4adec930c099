"""Reads CSV and TSV."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from typing import Any

from tandem.data.content import PromptField
from tandem.data.messages import looks_like_chat, parse_literal
from tandem.data.rows import Record
from tandem.errors import InputError

logger = logging.getLogger(__name__)

_HEADER_LINES = 50  # how far down the header may be
_COLUMN_NAME = re.compile(r"(?!\d)[^\s:?!]*( [^\s:?!]+){0,2}")
_TOTALS = re.compile(r"(grand )?totals?:?")


def read_csv(text: str, name: str, field: PromptField, separator: str) -> Iterator[Record]:
    """The rows below the header. Cells stay text, except that a prompt may be a list of chat messages."""
    csv.field_size_limit(2**31 - 1)  # the default refuses a prompt of over 128 KiB
    lines = [line.removeprefix("\ufeff") for line in io.StringIO(text)]
    top, separator, names = _find_header(lines[:_HEADER_LINES], name, field, separator)
    width = max(index for index, column in enumerate(names, 1) if column)
    labels = [column.lower() for column in names[:width]]
    # Spaces belong to the cells, unless the header is padded with them too.
    head = [line for line in lines[top:][:_HEADER_LINES] if line.strip()]
    padded = all(0 < line.count(f"{separator} ") >= len(names) - 1 for line in head[:2])
    if all(line.rstrip("\n").endswith(" ") for line in head):
        lines = [line.rstrip(" \n") + "\n" for line in lines]
    reader = csv.reader(lines[top + 1 :], delimiter=separator, skipinitialspace=padded, strict=True)
    chat_columns = [] if field.template else [column for column in names if not field.missing([column])]
    where = f"{name}, line {top + 2}"
    repeats, totals = [], None
    try:
        for cells in reader:
            words = [cell.strip().lower() for cell in cells]
            if any(words) and (len(cells) < width or any(words[width:])):
                raise csv.Error(f"cells in this row: {len(cells)}, in the header: {width}")
            if words[:width] != labels and sorted(words[:width]) == sorted(labels):
                raise InputError(f"{where}: the header comes again in another order. Split the file here.")
            if words[:width] == labels:  # files joined with `cat` have a header each
                repeats.append(where)
            elif any(words):
                totals = where if _TOTALS.fullmatch(words[0]) else None
                row = {column: cell for column, cell in zip(names, cells, strict=False) if column}
                yield where, row | {column: _parse_chat(row[column], where) for column in chat_columns}
            where = f"{name}, line {top + 2 + reader.line_num}"
    except csv.Error as error:
        fix = 'Put a cell that holds a separator, quote or line break in double quotes, and write " inside it as "".'
        raise InputError(f"{where}: {error}. {fix}") from None
    if totals:
        raise InputError(f"{totals}: the last row looks like totals. Remove it, or move it up if it is data.")
    if repeats:
        logger.warning("%d row(s) repeat the header and are not read (the first: %s).", len(repeats), repeats[0])


def _find_header(lines: list[str], name: str, field: PromptField, usual: str) -> tuple[int, str, list[str]]:
    """The index, the separator and the cells of the first line that names the prompt's columns."""
    readings = {
        (index, separator): [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        for index, line in enumerate(lines)
        for separator in dict.fromkeys(usual + ",;\t|")
    }
    widths = {place: sum(map(bool, names)) for place, names in readings.items()}
    if not any(widths.values()):
        raise InputError(f"{name} has no rows. Give it at least one prompt.")
    matches = [place for place, names in readings.items() if not field.missing(names)]
    matches = matches or [max(readings, key=lambda place: sum(map(str.isidentifier, readings[place])))]
    top, separator = place = max(matches, key=lambda place: widths[place] > 1)  # a title may be a column's name
    names = list(filter(None, readings[place]))
    field.require(names, f"{name}, line {top + 1}")
    if repeated := [column for column in names if names.count(column) > 1]:
        raise InputError(f"{name}, line {top + 1}: two columns are named {repeated[0]!r}. Rename one.")
    above = [widths[index, separator] for index in range(top)]
    # The lines above could be a table too, and this one a row in which a cell happens to be a column's name.
    is_table = set(above) == {len(names)} and sum(above) > 1
    is_table = is_table and all(map(_COLUMN_NAME.fullmatch, readings[0, separator]))
    if is_table or (top - matches[0][0] > 1 and all(above)):
        raise InputError(
            f"{name}: the header could be line 1 or line {top + 1}. If it is the later one, remove the lines above it. "
            "If not, check data.prompt_column and put cells in quotes."
        )
    if any(above):
        logger.warning("%s: the header is on line %d, and the text above it is not read.", name, top + 1)
    return top, separator, readings[place]


def _parse_chat(text: str, where: str) -> Any:
    messages = parse_literal(text) if looks_like_chat(text) else text
    if messages is None:
        raise InputError(f"{where}: the chat messages are not valid JSON. Correct the cell.")
    return messages
