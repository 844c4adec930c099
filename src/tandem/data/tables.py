"""Random access to rows, wherever they are kept."""

import pickle
import reprlib
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import Any, Protocol

from tandem.data.columns import Row
from tandem.data.content import PromptField
from tandem.errors import InputError

Record = tuple[int, Any]  # a value, after the number of the line or row that it starts on


class Table(Protocol):
    names: Collection[str]  # every column that any row has, as written

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str: ...

    def scan(self, columns: Collection[str]) -> Iterator[Row]:
        """Every row in order, and faster than by index. Columns other than `columns` may be left out."""


def as_row(value: Any, field: PromptField, where: str) -> Row:
    """Bare text or a bare message list is a row with one column."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, (str, list, tuple)):
        return {field.columns[0]: value}
    raise InputError(f"{where}: {reprlib.repr(value)} is not a row. Use an object with columns, text or chat messages.")


class ListTable:
    """Rows that are in memory already."""

    def __init__(self, name: str, values: Iterable[Any], field: PromptField) -> None:
        self._name = name
        self._rows = [
            value if type(value) is dict else as_row(value, field, self.where(i)) for i, value in enumerate(values)
        ]
        self.names: Collection[str] = dict.fromkeys(chain.from_iterable(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def where(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"

    def scan(self, columns: Collection[str]) -> Iterator[Row]:
        return iter(self._rows)


class SpooledTable:
    """Rows read once into a temporary file: they take no memory, and editing the source cannot disturb a run."""

    BLOCK = 64  # rows pickled together: enough to make a scan fast, few enough to keep one look-up cheap

    def __init__(self, name: str, records: Iterable[Record], field: PromptField, unit: str = "line") -> None:
        self._name, self._unit = name, unit
        self._numbers, self._offsets = array("q"), array("q", [0])
        self._file = tempfile.SpooledTemporaryFile(max_size=2**20)  # noqa: SIM115 (it lives as long as the table)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        names: dict[str, None] = {}
        records = iter(records)
        while block := list(islice(records, self.BLOCK)):
            rows = [value if type(value) is dict else as_row(value, field, self._at(n)) for n, value in block]
            names.update(dict.fromkeys(chain.from_iterable(rows)))
            if not self._numbers:  # a wrong column name should not wait for a long file
                field.require([str(name) for name in names], self._name)
            self._numbers.extend([number for number, _ in block])
            self._offsets.append(self._offsets[-1] + self._file.write(self._pickled(rows)))
        self.names: Collection[str] = names

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        return self._block(index // self.BLOCK)[index % self.BLOCK]

    def where(self, index: int) -> str:
        number = self._numbers[index]
        shares_line = self._numbers[max(index - 1, 0) : index + 2].count(number) > 1  # minified JSON
        return self._at(number) + (f", row {index + 1}" if shares_line else "")

    def scan(self, columns: Collection[str]) -> Iterator[Row]:
        return chain.from_iterable(map(self._block, range(len(self._offsets) - 1)))

    def _at(self, number: int) -> str:
        return f"{self._name}, {self._unit} {number}"

    def _pickled(self, rows: list[Row]) -> bytes:
        try:
            return pickle.dumps(rows)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"{self._name}: a row cannot be pickled ({error}). Pass a list instead.") from error

    def _block(self, number: int) -> list[Row]:
        with self._lock:
            self._file.seek(self._offsets[number])
            return pickle.loads(self._file.read(self._offsets[number + 1] - self._offsets[number]))


class JoinedTable:
    """Several tables, one after another."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._starts = list(accumulate(map(len, tables), initial=0))
        self.names: Collection[str] = dict.fromkeys(name for table in tables for name in table.names)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        table, index = self._find(index)
        return table[index]

    def where(self, index: int) -> str:
        table, index = self._find(index)
        return table.where(index)

    def scan(self, columns: Collection[str]) -> Iterator[Row]:
        return chain.from_iterable(table.scan(columns) for table in self._tables)

    def _find(self, index: int) -> tuple[Table, int]:
        number = bisect_right(self._starts, index) - 1
        return self._tables[number], index - self._starts[number]
