"""Reads one data file, by its extension."""

import gzip
import zlib
from pathlib import Path

from tandem.config.encoding import decode_text
from tandem.data.csv_text import read_csv
from tandem.data.json_text import read_json
from tandem.data.objects import numbered
from tandem.data.request import DataRequest
from tandem.data.rows import Record
from tandem.errors import InputError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def file_format(path: Path) -> str | None:
    """One of FORMATS, or None."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def read_file(path: Path, name: str, request: DataRequest) -> list[Record]:
    """The rows of a file, which messages call `name`."""
    suffix = file_format(path)
    if suffix is None:
        raise InputError(f"{request.key}: the format of {path} is unknown. Save it as one of {', '.join(FORMATS)}.")
    if suffix == ".parquet":
        return _read_parquet(path, name)
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged: {error}. Copy or download it again.") from None
    text = decode_text(raw, name, request.config.encoding, "Save the file as UTF-8, or set data.encoding.")
    if suffix in (".csv", ".tsv"):
        return list(read_csv(text, name, request.field, "\t" if suffix == ".tsv" else ","))
    return read_json(text, name, request)


def holds_bytes(path: Path) -> bool:
    """Whether a Parquet file holds the bytes of images."""
    import pyarrow.parquet

    try:
        schema = pyarrow.parquet.read_schema(path)
    except pyarrow.ArrowException:
        return False  # reading it will say what is wrong
    return any("binary" in str(column.type) and "image" in f"{column.name.lower()} {column.type}" for column in schema)


def _read_parquet(path: Path, name: str) -> list[Record]:
    import pyarrow.parquet

    try:
        return numbered(pyarrow.parquet.ParquetFile(path).read().to_pylist(), name)
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a readable Parquet file: {error} Write or download it again.") from None
