"""Reads one data file, by its extension."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.config.encoding import find_encoding
from tandem.data.formats.csv_text import read_csv
from tandem.data.formats.json_text import read_json
from tandem.data.formats.objects import ARROW_BATCH, numbered
from tandem.data.request import DataRequest
from tandem.data.table import Record
from tandem.errors import InputError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BINARY_STARTS = (b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip and xlsx, Parquet, xls, gzip


def file_format(path: Path) -> str | None:
    """One of FORMATS, or None."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def read_file(path: Path, name: str, request: DataRequest) -> Iterator[Record]:
    """The rows of a file, which messages call `name`."""
    suffix = file_format(path)
    if suffix is None:
        raise InputError(f"{request.key}: the format of {path} is unknown. Save it as one of {', '.join(FORMATS)}.")
    if suffix == ".parquet":
        return numbered(_read_parquet(path, name, request), name)
    return _read_text(path, name, suffix, request)


def _read_text(path: Path, name: str, suffix: str, request: DataRequest) -> Iterator[Record]:
    encoding = request.config.encoding
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except (LookupError, ValueError):
        raise InputError(f"data.encoding: {encoding!r} is unknown. Use a name such as 'utf-8' or 'cp1252'.") from None
    binary: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    try:
        with binary:
            if binary.read(4).startswith(_BINARY_STARTS):
                raise InputError(f"{name} is a binary file, not text. Correct its extension, or save it as CSV.")
            binary.seek(0)
            encoding = find_encoding(binary, name, encoding)
            binary.seek(0)
            text = io.TextIOWrapper(binary, encoding)
            if suffix in (".csv", ".tsv"):
                yield from read_csv(text, name, request, separator="\t" if suffix == ".tsv" else ",")
            else:
                yield from read_json(text, name, request, has_lines=suffix != ".json")
    except UnicodeError as error:
        problem = str(error)
        if isinstance(error, UnicodeDecodeError) or not problem.startswith(name):
            problem = f"{name}: the text is not {encoding} ({error})"
        raise InputError(f"{problem}. Save the file as UTF-8, or set data.encoding.") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged: {error}. Copy or download it again.") from None


def _read_parquet(path: Path, name: str, request: DataRequest) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            request.field.require(file.schema_arrow.names, name)
            for batch in file.iter_batches(ARROW_BATCH, use_threads=False):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a readable Parquet file: {error} Write or download it again.") from None
