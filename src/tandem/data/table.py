"""Random access to rows, wherever they are kept."""

import pickle
import reprlib
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tandem.data.columns import Row
from tandem.data.content import PromptField
from tandem.errors import InputError, TandemError

Record = tuple[str, Any]  # a row's place, such as "train.jsonl, line 12", and its value
MAX_NESTING = 100
TOO_DEEP = f"the row has lists or objects nested over {MAX_NESTING} deep. Flatten it."
_NESTED = (dict, list, tuple)


@dataclass(frozen=True)
class Table:
    """Rows exactly as they were read. They need not have the same columns, nor a column one type."""

    names: Collection[str]  # every column that any row has
    length: int
    row: Callable[[int], Row]
    where: Callable[[int], str]
    scan: Callable[[Collection[str]], Iterator[Row]]  # every row in order; it may leave out the columns not named


def as_row(value: Any, field: PromptField, where: str) -> Row:
    """The value as a row. Bare text or a bare message list is a row with one column."""
    if type(value) is dict:
        return value
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, (str, list, tuple)):
        return {field.columns[0]: value}
    raise InputError(f"{where}: {reprlib.repr(value)} is not a row. Use an object with columns, text or chat messages.")


def check_nesting(value: Any, where: str) -> None:
    """Refuses a value so deep that copying or saving it would overflow the stack later in the run."""
    level = [value] if isinstance(value, _NESTED) else []
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = list({id(item): item for item in inner if isinstance(item, _NESTED)}.values())
        if not level:
            return
    raise InputError(f"{where}: {TOO_DEEP}")


def store(records: Iterable[Record], field: PromptField, name: str) -> Table:
    """Reads rows into a temporary database, where they take no memory and editing the source cannot disturb them."""
    names: dict[str, None] = {}

    def entries() -> Iterator[tuple[str, bytes]]:
        for count, (where, value) in enumerate(records, 1):
            row = as_row(value, field, where)
            if not row.keys() <= names.keys():
                names.update(dict.fromkeys(row))
            if count == 64:  # a wrong column name should not wait for a long file
                field.require([str(column) for column in names], name)
            try:
                yield where.encode(errors="replace").decode(), pickle.dumps(row)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InputError(f"{where}: the row cannot be pickled ({error}). Pass a list instead.") from error

    try:
        with tempfile.NamedTemporaryFile() as file:  # its name goes at once, so a run that is killed leaves nothing
            database = sqlite3.connect(file.name, check_same_thread=False, cached_statements=0)  # for any thread
            database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        with database:
            database.execute("CREATE TABLE rows (place TEXT, row BLOB)")
            length = database.executemany("INSERT INTO rows VALUES (?, ?)", entries()).rowcount
    except (sqlite3.DataError, OverflowError):
        raise InputError(f"{name} has a row of over 1 GB. Remove it.") from None
    except sqlite3.OperationalError as error:
        raise TandemError(
            f"{name}: cannot copy the rows to the temporary folder ({error}). "
            f"Make room in {tempfile.gettempdir()}, or set TMPDIR to a folder on another disk."
        ) from None

    def fetch(column: str, index: int) -> Any:
        return database.execute(f"SELECT {column} FROM rows WHERE rowid = ?", (index + 1,)).fetchone()[0]

    def scan(columns: Collection[str]) -> Iterator[Row]:
        return (pickle.loads(row) for (row,) in database.execute("SELECT row FROM rows ORDER BY rowid"))

    return Table(names, length, lambda i: pickle.loads(fetch("row", i)), lambda i: fetch("place", i), scan)
