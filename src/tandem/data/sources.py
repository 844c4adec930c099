"""Decides what kind of source the data is."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from tandem.config.data import DataConfig
from tandem.config.locations import is_hub_name
from tandem.data.formats.files import read_file
from tandem.data.formats.folders import files_of_split
from tandem.data.formats.objects import read_object
from tandem.data.request import DataRequest
from tandem.data.rows import Rows
from tandem.data.table import Table, store
from tandem.errors import InputError, did_you_mean
from tandem.system import status


def open_rows(
    source: Any, config: DataConfig, split: Literal["train", "eval"], key: str | None = None, needs_prompts: bool = True
) -> Rows:
    """Reads and checks a file, a folder, a hub data set or a Python object. It needs no tokenizer."""
    request = DataRequest(config, split, key, needs_prompts)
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


def _read_location(location: str, request: DataRequest) -> Table:
    path = Path(location).expanduser()
    if path.is_dir():
        return _read_folder(path, request)
    if path.exists():
        return store(read_file(path, path.name, request), request.field, path.name)
    # Asking the hub takes seconds, so what looks like a mistyped path is reported at once.
    if is_hub_name(location) and not path.parent.is_dir():
        return _read_hub(location, request)
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, neighbours) or " Give a file, a folder, or a hub name such as 'openai/gsm8k'."
    raise InputError(f"{request.key}: {location} does not exist.{hint}")


def _read_folder(folder: Path, request: DataRequest) -> Table:
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        return _read_saved(folder, request)
    card = folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return _read_hub(str(folder), request)  # the card says which files make each subset and split
    if request.config.subset and (folder / request.config.subset).is_dir():
        folder /= request.config.subset
    records = (read_file(folder / file, file.as_posix(), request) for file in files_of_split(folder, request))
    return store(chain.from_iterable(records), request.field, folder.name)


def _read_saved(folder: Path, request: DataRequest) -> Table:
    """A folder written by `save_to_disk`."""
    import datasets

    try:
        data = datasets.load_from_disk(str(folder))
    except Exception as error:  # `datasets` has no common base for its errors
        raise InputError(f"{request.key}: cannot load the saved set {folder}: {error}. Save it again.") from error
    return read_object(data, folder.name, request)


def _read_hub(name: str, request: DataRequest) -> Table:
    """A hub data set, or a copy of its repository."""
    import datasets

    try:
        with status.doing(f"fetching the data set {name}"):
            data = datasets.load_dataset(name, request.config.subset, revision=request.revision)
    except Exception as error:
        raise InputError(
            f"{request.key}: cannot load {name!r} as a hub data set: {error}\n"
            "Check the name, data.subset and the network; a private set needs `hf auth login`."
        ) from error
    return read_object(data, name, request)
