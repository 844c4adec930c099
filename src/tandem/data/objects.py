"""Reads data that is passed from Python."""

import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from copy import copy
from itertools import islice
from typing import Any

import numpy as np

from tandem.data.columns import Row
from tandem.data.image_columns import undecoded
from tandem.data.request import DataRequest
from tandem.data.rows import Record, Rows
from tandem.errors import InputError

MAX_ITERATED_ROWS = 10_000_000  # an endless iterator must end in an error


def read_object(data: Any, name: str, request: DataRequest) -> Rows:
    """The rows in a list, a mapping, a frame, an Arrow table, a `datasets` set or any iterable."""
    data, name = unwrap(data, name, request)
    if is_a(data, "datasets", "Dataset"):  # it stays on the disk
        rows, names = data.with_format(None), data.column_names
        return Rows(rows, names, lambda index: f"{name}, row {index + 1}", request, undecoded=undecoded(data))
    if is_a(data, "pyarrow", "Table"):
        data = data.to_pylist()
    elif is_a(data, "pandas", "DataFrame"):  # iterating over it would give its column names
        data = map(_with_lists, data.to_dict("records"))
    elif isinstance(data, bytes | Set) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"{name} is of type {type(data).__name__}. Pass a path, a list of rows or a `datasets` set.")
    return Rows.of(read_all(data, name), request)


def read_all(data: Iterable[Any], name: str) -> list[Record]:
    """Each value of an iterable that must end, with its place."""
    rows = list(map(copy, islice(data, MAX_ITERATED_ROWS + 1)))  # a generator may reuse its row
    if len(rows) > MAX_ITERATED_ROWS:
        fix = "Cut it short. Only training data may be endless, as an IterableDataset."
        raise InputError(f"{name} goes on for over {MAX_ITERATED_ROWS:,} rows. {fix}")
    return numbered(rows, name)


def unwrap(data: Any, name: str, request: DataRequest) -> tuple[Any, str]:
    """The rows inside a mapping of splits or of columns, and their name for messages."""
    if not isinstance(data, Mapping):
        return data, name
    by_name = {str(key): value for key, value in data.items()}
    if request.field.missing(by_name) and (request.split in by_name or not any(map(_is_column, data.values()))):
        split = request.choose_split(by_name)
        if not isinstance(by_name[split], Iterable) or isinstance(by_name[split], str):
            raise InputError(f"{name}, split {split} is a single value. Make it a list of rows.")
        return unwrap(by_name[split], f"{name}, split {split}", request)
    request.field.require(by_name, name)
    columns = list(data.values())
    if any(isinstance(c, str) or not isinstance(c, Sequence) or len(c) != len(columns[0]) for c in columns):
        raise InputError(f"{name}: the columns are not lists of one length. Make them so, or give a list of rows.")
    return [dict(zip(by_name, values, strict=True)) for values in zip(*columns, strict=True)], name


def holds_sets(data: Any, request: DataRequest) -> bool:
    """Whether this is a mapping of named sets, and neither of one set's columns nor of its splits."""
    if not isinstance(data, Mapping) or not data or any(map(_is_column, data.values())):
        return False
    names = set(map(str, data))
    return bool(request.field.missing(names)) and names.isdisjoint((request.split, request.config.train_split, "train"))


def numbered(values: Iterable[Any], name: str) -> list[Record]:
    """Each value with its place."""
    return [(f"{name}, row {number}", value) for number, value in enumerate(values, 1)]


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without the import: nothing can be an instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _with_lists(row: Row) -> Row:
    """A frame that was read from Parquet holds its chats as arrays."""
    return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in row.items()}


def _is_column(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and not isinstance(value[0], Mapping))
