"""Data passed from Python."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np

from tandem.data.columns import Row
from tandem.data.request import DataRequest
from tandem.data.table import Record, Table, as_row, check_nesting, store
from tandem.errors import InputError

STREAM_LIMIT = 10_000_000  # rows; an endless stream must end in an error, not in a full disk
ARROW_BATCH = 512  # rows turned into Python objects at a time


def read_object(source: Any, name: str, request: DataRequest) -> Table:
    """A table of the rows in a list, a mapping, a frame, an Arrow table, a `datasets` set or any iterable."""
    source, name = unwrap(source, name, request)
    if _is_a(source, "datasets", "Dataset"):
        if source.format["type"] != "custom":  # a transform makes its columns as rows are read: it is a stream
            return _dataset_table(source.with_format(None), name)
    elif _is_a(source, "pyarrow", "Table"):
        rows = chain.from_iterable(batch.to_pylist() for batch in source.to_batches(ARROW_BATCH))
        return store(numbered(rows, name), request.field, name)
    elif _is_a(source, "pandas", "DataFrame"):  # iterating over it would give its column names
        return _list_table(map(_with_lists, source.to_dict("records")), name, request)
    elif isinstance(source, (list, tuple)):
        return _list_table(source, name, request)
    elif isinstance(source, (bytes, Set)) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError(f"{name} is of type {type(source).__name__}. Pass a path, a list of rows or a `datasets` set.")
    return store(_checked(_finite(source, name), name), request.field, name)


def unwrap(source: Any, name: str, request: DataRequest) -> tuple[Any, str]:
    """The rows inside a mapping of splits or of columns, and their name for messages."""
    if not isinstance(source, Mapping):
        return source, name
    by_name = {str(key): value for key, value in source.items()}
    if request.field.missing(by_name) and (request.split in by_name or not any(map(_is_column, source.values()))):
        split = request.choose_split(by_name)
        if isinstance(by_name[split], str):
            raise InputError(f"{name}, split {split} is text. Make it a list of rows.")
        return unwrap(by_name[split], f"{name}, split {split}", request)
    request.field.require(by_name, name)
    columns = list(source.values())
    if any(isinstance(c, str) or not isinstance(c, Sequence) or len(c) != len(columns[0]) for c in columns):
        raise InputError(f"{name}: the columns are not lists of one length. Make them so, or give a list of rows.")
    return [dict(zip(by_name, values, strict=True)) for values in zip(*columns, strict=True)], name


def holds_sets(source: Any, request: DataRequest) -> bool:
    """Whether this is a mapping of named sets, and neither of one set's columns nor of its splits."""
    if not isinstance(source, Mapping) or not source or any(map(_is_column, source.values())):
        return False
    names = set(map(str, source))
    return bool(request.field.missing(names)) and names.isdisjoint((request.split, request.config.train_split, "train"))


def numbered(values: Iterable[Any], name: str) -> Iterator[Record]:
    """Each value with its place."""
    return ((f"{name}, row {number}", value) for number, value in enumerate(values, 1))


def _list_table(values: Iterable[Any], name: str, request: DataRequest) -> Table:
    """These rows stay in memory, so they may hold objects that cannot be pickled."""
    rows = [as_row(value, request.field, where) for where, value in _checked(values, name)]
    names = dict.fromkeys(chain.from_iterable(rows))
    return Table(names, len(rows), rows.__getitem__, lambda index: f"{name}, row {index + 1}", lambda _: iter(rows))


def _dataset_table(data: Any, name: str) -> Table:
    """A `datasets.Dataset` is on disk already, and its own methods know which rows are selected."""

    def scan(columns: Collection[str]) -> Iterator[Row]:
        for batch in data.select_columns(list(columns)).iter(ARROW_BATCH):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))

    return Table(data.column_names, len(data), data.__getitem__, lambda index: f"{name}, row {index + 1}", scan)


def _checked(values: Iterable[Any], name: str) -> Iterator[Record]:
    for where, value in numbered(values, name):
        check_nesting(value, where)
        yield where, value


def _finite(stream: Iterable[Any], name: str) -> Iterator[Any]:
    for number, value in enumerate(stream, 1):
        if number > STREAM_LIMIT:
            raise InputError(f"{name} goes on for over {STREAM_LIMIT:,} rows. Cut it short, as with `.take(n)`.")
        yield value


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without the import: nothing can be an instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _with_lists(row: Row) -> Row:
    """A frame that was read from Parquet holds its chats as arrays."""
    return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in row.items()}


def _is_column(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and not isinstance(value[0], Mapping))
