"""CSV and TSV. Cells stay text, except that a prompt may be a list of chat messages."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from tandem.data.columns import plain
from tandem.data.content import PromptField
from tandem.data.messages import looks_like_chat, parse_literal
from tandem.data.request import DataRequest
from tandem.data.table import Record, check_nesting
from tandem.errors import InputError

logger = logging.getLogger(__name__)

_HEADER_LINES = 50  # how far down the header may be
_TOTALS = ("total", "totals", "total:", "grand total")
_QUOTE = 'Put a cell that holds a separator, quote or line break in double quotes, and write " inside it as "".'
_COLUMN_NAME = re.compile(r"[^\s:?!]*( [^\s:?!]+){0,2}")


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def read_csv(file: Iterable[str], name: str, request: DataRequest, separator: str) -> Iterator[Record]:
    """The rows below the header. `separator` is the one that the extension suggests."""
    csv.field_size_limit(2**31 - 1)  # the default refuses a prompt of over 128 KiB
    lines: Iterator[str] = (line.removeprefix("\ufeff") for line in file)  # files joined with `cat` have a mark each
    head = list(islice(lines, _HEADER_LINES))
    header = _find_header(head, separator, request.field, name)
    if header is None:
        return iter(())
    named = [column for column in header.names if column]
    request.field.require(named, f"{name}, line {header.line}")
    column, count = Counter(named).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name}, line {header.line}: two columns are named {column!r}. Rename one.")
    if any(line.strip(" \t\n,;|") for line in head[: header.line - 1]):
        logger.warning("%s: the header is on line %d, and the text above it is not read.", name, header.line)

    # Spaces belong to the cells, unless the header and the rows alike are padded with them.
    sample = [line.rstrip("\n") for line in head[header.line - 1 :] if line.strip()]
    lines = chain(head[header.line :], lines)
    if all(line.endswith(" ") for line in sample):
        lines = (line.rstrip(" \n") + "\n" for line in lines)
    padded = all(0 < line.count(header.separator + " ") >= len(header.names) - 1 for line in sample[:2])
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
    chat_columns = [] if request.config.prompt_template else [c for c in named if not request.field.missing([c])]
    return _records(reader, header, chat_columns, name)


def _find_header(head: list[str], usual: str, field: PromptField, name: str) -> _Header | None:
    """The first line that names the prompt's columns. Failing that the likeliest line, to list in the error."""
    readings = {
        (number, separator): _Header(number, separator, [cell.strip() for cell in cells])
        for number, line in enumerate(head, 1)
        if line.strip(" \t\n,;|")
        for separator in dict.fromkeys(usual + ",;\t|")
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    }
    matches = [header for header in readings.values() if not field.missing(header.names)]
    if not matches:
        return max(readings.values(), key=_count_identifiers, default=None)

    # A title may consist of a column's name, so a line with several names goes first.
    header = max(matches, key=lambda header: header.width > 1)
    above: list[_Header] = []  # the lines that run down to the header with no gap
    while (header.line - len(above) - 1, header.separator) in readings:
        above.append(readings[header.line - len(above) - 1, header.separator])
    if not above:
        return header
    if matches[0].line < header.line:
        unclear = len(above) > 1 or not _could_be_names(header)
    else:  # they could be a header and its rows, of which one happens to hold the name of the prompt's column
        is_table = all(line.width == header.width for line in above) and _could_be_names(above[-1])
        unclear = is_table and (header.width > 1 or len(above) > 1)
    if unclear:
        raise InputError(
            f"{name}: the header could be line {min(matches[0].line, above[-1].line)} or line {header.line}. If it is "
            f"the later one, remove the lines above it. If not, check data.prompt_column and put cells in quotes."
        )
    return header


def _could_be_names(header: _Header) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell) and not cell[:1].isdecimal() for cell in header.names)


def _count_identifiers(header: _Header) -> int:
    return header.width if all(not cell or plain(cell).isidentifier() for cell in header.names) else 0


def _records(reader: Any, header: _Header, chat_columns: list[str], name: str) -> Iterator[Record]:
    names = header.names
    width = max(index for index, column in enumerate(names) if column) + 1
    labels = [column.lower() for column in names[:width]]
    known = set(labels)
    where = f"{name}, line {header.line + 1}"  # of the row being read
    last = ("", "")  # the place and first cell of the last row
    repeats = []
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                    raise csv.Error(f"cells in this row: {len(cells)}, in the header: {width}")
                if cells[0].strip().lower() in known and _repeats_header(cells[:width], labels, where):
                    repeats.append(where)
                else:
                    row: dict[str, Any] = dict(zip(names, cells, strict=False))
                    row.pop("", None)  # a column without a name, such as the index that pandas writes
                    for column in chat_columns:
                        if looks_like_chat(row[column]):
                            row[column] = _parse_chat(row[column], where)
                    yield where, row
                    last = where, cells[0]
            where = f"{name}, line {header.line + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where}: {error}. {_QUOTE}") from None
    if last[1].strip().lower() in _TOTALS:
        raise InputError(f"{last[0]}: this looks like a row of totals. Remove it, or move it up if it is data.")
    if repeats:
        logger.warning("%d row(s) repeat the header and are not read (the first: %s).", len(repeats), repeats[0])


def _repeats_header(cells: list[str], labels: list[str], where: str) -> bool:
    """Whether the row is the header of another file that was joined to this one."""
    found = [cell.strip().lower() for cell in cells]
    if found != labels and sorted(found) == sorted(labels):
        raise InputError(f"{where}: the header comes again with its columns in another order. Split the file here.")
    return found == labels


def _parse_chat(text: str, where: str) -> Any:
    messages = parse_literal(text)
    if messages is None:
        raise InputError(f"{where}: the chat messages are not valid JSON. Correct the cell.")
    check_nesting(messages, where)
    return messages
