"""Data passed from Python."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from tandem.data.columns import Row
from tandem.data.formats.arrow import ArrowTable, DatasetTable
from tandem.data.request import Request
from tandem.data.tables import ListTable, Record, SpooledTable, Table
from tandem.errors import InputError

STREAM_LIMIT = 10_000_000  # rows; an endless stream must end in an error, not in a full disk


def read_object(source: Any, name: str, request: Request) -> Table:
    if _is_a(source, "datasets", "Dataset"):
        if source.format["type"] != "custom":  # a transform makes its columns as rows are read: it is a stream
            return DatasetTable(name, source.with_format(None))
    elif _is_a(source, "pyarrow", "Table"):
        return ArrowTable(name, source)
    elif _is_a(source, "pandas", "DataFrame"):  # iterating over it would give its column names
        return ListTable(name, map(_with_lists, source.to_dict("records")), request.field)
    elif isinstance(source, Mapping):
        return _read_mapping(source, name, request)
    elif isinstance(source, (list, tuple)):
        return ListTable(name, source, request.field)
    elif isinstance(source, (bytes, Set)) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError(f"{name} is of type {type(source).__name__}. Pass a path, a list of rows or a `datasets` set.")
    return SpooledTable(name, _numbered(source, name), request.field, unit="row")


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without the import: nothing can be an instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _with_lists(row: Row) -> Row:
    """A frame that was read from Parquet holds its chats as arrays."""
    return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in row.items()}


def _read_mapping(source: Mapping[Any, Any], name: str, request: Request) -> Table:
    """Columns by name if the prompt's are among them, or else splits by name."""
    keys = [str(key) for key in source]
    if request.field.missing(keys) and not any(map(_is_column, source.values())):
        split = request.choose_split(keys)
        return read_object(source[split], f"{name}, split {split}", request)
    request.field.require(keys, name)
    columns = list(source.values())
    if any(isinstance(c, str) or not isinstance(c, Sequence) or len(c) != len(columns[0]) for c in columns):
        raise InputError(f"{name}: the columns are not lists of one length. Make them so, or pass a list of rows.")
    rows = (dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True))
    return ListTable(name, rows, request.field)


def _is_column(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and not isinstance(value[0], Mapping))


def _numbered(source: Any, name: str) -> Iterator[Record]:
    for number, value in enumerate(source, 1):
        if number > STREAM_LIMIT:
            raise InputError(
                f"{name} goes on for over {STREAM_LIMIT:,} rows. Cut the stream short, as with `.take(n)`."
            )
        yield number, dict(value) if isinstance(value, dict) else value  # a generator may reuse one dict
