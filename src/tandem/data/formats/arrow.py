"""Parquet files and `datasets` sets. Their rows stay in Arrow, mapped from disk."""

import mmap
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tandem.data.columns import Row
from tandem.data.request import Request
from tandem.data.tables import Table
from tandem.errors import InputError

_BATCH = 4096


class ArrowTable:
    """A `pyarrow.Table`."""

    def __init__(self, name: str, data: Any) -> None:
        self._name, self._data = name, data
        self.names: Collection[str] = data.column_names

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Row:
        return self._data.slice(index, 1).to_pylist()[0]

    def where(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"

    def scan(self, columns: Collection[str]) -> Iterator[Row]:
        for batch in self._data.select([name for name in self.names if name in columns]).to_batches(_BATCH):
            yield from batch.to_pylist()


class DatasetTable(ArrowTable):
    """A `datasets.Dataset`, read through its own methods: they know which rows are selected and how to decode them."""

    def __getitem__(self, index: int) -> Row:
        return self._data[index]

    def scan(self, columns: Collection[str]) -> Iterator[Row]:
        for batch in self._data.select_columns([name for name in self.names if name in columns]).iter(_BATCH):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))


def read_parquet(path: Path, name: str, request: Request) -> Table:
    import pyarrow
    import pyarrow.parquet

    # Parquet is compressed in large groups of rows. Unpacked once to a temporary file, any row is cheap to reach.
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as source:
            request.field.require(source.schema_arrow.names, name)
            with tempfile.TemporaryFile() as file:
                with pyarrow.ipc.new_stream(file, source.schema_arrow) as writer:
                    for batch in source.iter_batches(_BATCH, use_threads=False):
                        writer.write_batch(batch)
                file.flush()
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a readable Parquet file: {error} Write or download it again.") from None
    return ArrowTable(name, pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped)).read_all())


def read_saved(folder: Path, request: Request) -> Table:
    """A folder written by `save_to_disk`."""
    import datasets

    try:
        data = datasets.load_from_disk(str(folder))
    except Exception as error:  # `datasets` has no common base for its errors
        raise InputError(f"{request.key}: cannot load the saved set {folder}: {error}. Save it again.") from error
    return _one_split(data, folder.name, request)


def read_hub(name: str, request: Request) -> Table:
    """A hub data set, or a copy of its repository."""
    import datasets

    try:
        data = datasets.load_dataset(name, request.config.subset)
    except Exception as error:
        raise InputError(
            f"{request.key}: cannot load {name!r} as a hub data set: {error}\n"
            "Check the name, data.subset and the network; a private set needs `hf auth login`."
        ) from error
    return _one_split(data, name, request)


def _one_split(data: Any, name: str, request: Request) -> Table:
    if isinstance(data, Mapping):
        split = request.choose_split(data)
        data, name = data[split], f"{name}, split {split}"
    return DatasetTable(name, data.with_format(None))
