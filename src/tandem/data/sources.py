"""Decides what kind of source the data is."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from tandem.config.schema import DataConfig
from tandem.data.formats.arrow import read_hub
from tandem.data.formats.files import file_format, read_file, read_folder
from tandem.data.formats.objects import read_object
from tandem.data.request import Request
from tandem.data.rows import Rows
from tandem.data.tables import Table
from tandem.errors import InputError, did_you_mean


def open_rows(source: Any, config: DataConfig, split: Literal["train", "eval"]) -> Rows:
    """Reads and checks a file, a folder, a hub data set or a Python object. It needs no tokenizer."""
    request = Request(config, split)
    if source is None or (isinstance(source, str) and not source.strip()):
        raise InputError(f"{request.key} is not set. Give it a file, a folder or a hub name.")
    if not isinstance(source, (str, os.PathLike)):
        return Rows(read_object(source, request.key, request), request.field, request.key)
    location = os.fspath(source)
    try:
        table = _read_location(location, request)
    except OSError as error:
        raise InputError(f"{request.key}: cannot read {location}: {error}") from error
    return Rows(table, request.field, f"{request.key} ({location})")


def _read_location(location: str, request: Request) -> Table:
    path = Path(location).expanduser()
    if path.is_dir():
        return read_folder(path, request)
    if path.exists():
        return read_file(path, path.name, request)
    # Asking the hub takes seconds, so what looks like a mistyped path is reported at once.
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not file_format(path) and not path.parent.is_dir():
        return read_hub(location, request)
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, neighbours) or " Give a file, a folder, or a hub name such as 'openai/gsm8k'."
    raise InputError(f"{request.key}: {location} does not exist.{hint}")
