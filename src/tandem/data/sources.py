"""Reads a source that is named: a file, a folder or a hub data set."""

import glob
import re
from pathlib import Path

from tandem.config.locations import is_hub_name
from tandem.data.files import file_format, holds_bytes, read_file
from tandem.data.folders import files_of_split
from tandem.data.objects import read_object
from tandem.data.request import DataRequest
from tandem.data.rows import Record, Rows
from tandem.errors import InputError, did_you_mean
from tandem.system import status
from tandem.system.redaction import redact_urls


def read_location(location: str, request: DataRequest) -> Rows:
    """Reads a file, a folder or a hub data set."""
    if not location.strip() or "://" in location:
        raise InputError(f"{request.key}: {redact_urls(location)!r} is no file, folder or hub name. Give it one.")
    request.name = f"{request.key} ({location})"
    try:
        return _read_path_or_name(location, request)
    except OSError as error:
        raise InputError(f"{request.key}: cannot read {location}: {error}") from error


def _read_path_or_name(location: str, request: DataRequest) -> Rows:
    path = Path(location).expanduser()
    if path.is_dir():
        return _read_folder(path, request)
    if path.exists():
        return _read_files(path.parent, [Path(path.name)], request)
    # Asking the hub takes seconds, so what looks like a mistyped path is reported at once.
    if is_hub_name(location) and not path.parent.is_dir():
        return _load_dataset(location, request)
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, neighbours) or " Give a file, a folder, or a hub name such as 'openai/gsm8k'."
    raise InputError(f"{request.key}: {location} does not exist.{hint}")


def _read_folder(folder: Path, request: DataRequest) -> Rows:
    request.folder = folder
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        return _load_from_disk(folder, request)
    card = folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return _load_dataset(str(folder), request)  # the card says which files make each subset and split
    if request.config.subset and (folder / request.config.subset).is_dir():
        folder /= request.config.subset
    return _read_files(folder, files_of_split(folder, request), request)


def _read_files(folder: Path, files: list[Path], request: DataRequest) -> Rows:
    """Read files into memory, unless they are Parquet files with images in them, which stay on the disk."""
    if all(file_format(file) == ".parquet" and holds_bytes(folder / file) for file in files):
        import datasets

        request.folder = (folder / files[0]).parent
        name = files[0].as_posix() if len(files) == 1 else folder.name
        return read_object(
            datasets.Dataset.from_parquet([glob.escape(str(folder / file)) for file in files]), name, request
        )
    records: list[Record] = []
    folders: list[Path] = []
    for file in files:
        records += read_file(folder / file, file.as_posix(), request)
        folders += [(folder / file).parent] * (len(records) - len(folders))
    return Rows.of(records, request, folders)


def _load_from_disk(folder: Path, request: DataRequest) -> Rows:
    import datasets

    try:
        data = datasets.load_from_disk(str(folder))
    except Exception as error:  # `datasets` has no common base for its errors
        raise InputError(f"{request.key}: cannot load the saved set {folder}: {error}. Save it again.") from error
    return read_object(data, folder.name, request)


def _load_dataset(name: str, request: DataRequest) -> Rows:
    """Reads a hub data set, or a copy of its repository."""
    import datasets

    try:
        with status.doing(f"fetching the data set {name}"):
            data = datasets.load_dataset(name, request.config.subset, revision=request.revision)
    except Exception as error:
        raise InputError(
            f"{request.key}: cannot load {name!r} as a hub data set: {error}\n"
            "Check the name, data.subset, the revision and the network; a private set needs `hf auth login`."
        ) from error
    return read_object(data, name, request)
