"""A table whose every row is known to hold a prompt."""

from collections.abc import Iterator
from itertools import islice

from tandem.data.columns import Row, cell, plain, spellings
from tandem.data.content import Content, PromptField
from tandem.data.tables import Table
from tandem.errors import InputError


class Rows:
    """The rows of one split, all with the same columns. Made by `open_rows`."""

    def __init__(self, table: Table, field: PromptField, name: str) -> None:
        self._table, self._field = table, field
        self.name = name  # for messages: "data.train (train.jsonl)"
        if not len(table):
            raise InputError(f"{name} has no rows. Give it at least one prompt.")
        for column in table.names:
            if not isinstance(column, str):
                raise InputError(f"{name} has a column named {column!r}. Column names must be text.")
        field.require(table.names, name)
        self.columns = spellings(table.names)
        for _ in self.contents():  # a bad row must stop the run now, not at step 500
            pass

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:
        row = self._table[range(len(self))[index]]
        return {name: cell(row, name) for name in self.columns}

    def where(self, index: int) -> str:
        """The row's place, for messages: "train.jsonl, line 12"."""
        return self._table.where(range(len(self))[index])

    def content(self, row: Row) -> Content:
        """The prompt of one of these rows."""
        return self._field.read(row)

    def blocks(self) -> Iterator[list[Row]]:
        """Every row as it was read, some at a time."""
        rows = self._table.scan(self._table.names)
        while block := list(islice(rows, 1024)):
            yield block

    def contents(self) -> Iterator[Content]:
        """The prompt of every row, in order."""
        wanted = {plain(name) for name in self._field.columns}
        for index, row in enumerate(self._table.scan([name for name in self._table.names if plain(name) in wanted])):
            try:
                yield self._field.read(row)
            except InputError as error:
                raise InputError(f"{self.where(index)}: {error}") from None
