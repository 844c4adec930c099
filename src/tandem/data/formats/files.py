"""Chooses a file's reader by its extension, and a folder's files by their names."""

import re
from pathlib import Path

from tandem.data.formats.arrow import read_hub, read_parquet, read_saved
from tandem.data.formats.csv_text import read_csv
from tandem.data.formats.json_text import read_json
from tandem.data.formats.text import read_lines
from tandem.data.request import Request
from tandem.data.tables import JoinedTable, Table
from tandem.errors import InputError

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_METADATA = ("dataset_info.json", "dataset_infos.json")


def file_format(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _FORMATS else None


def read_file(path: Path, name: str, request: Request) -> Table:
    suffix = file_format(path)
    if suffix is None:
        raise InputError(f"{request.key}: the format of {path} is unknown. Save it as one of {', '.join(_FORMATS)}.")
    if suffix == ".parquet":
        return read_parquet(path, name, request)
    lines = read_lines(path, name, request.config.encoding)
    if suffix in (".csv", ".tsv"):
        return read_csv(lines, name, request, separator="\t" if suffix == ".tsv" else ",")
    return read_json(lines, name, request)


def read_folder(folder: Path, request: Request) -> Table:
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        return read_saved(folder, request)
    card = folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return read_hub(str(folder), request)  # the card says which files make each subset and split
    if request.config.subset and (folder / request.config.subset).is_dir():
        folder /= request.config.subset

    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if file_format(path) and path.is_file())
    files = [file for file in files if file.name not in _METADATA and not re.search(r"(^|/)\.", file.as_posix())]
    if not files:
        raise InputError(f"{request.key}: {folder} holds no data file. Add one ending in {', '.join(_FORMATS)}.")
    return JoinedTable([read_file(folder / file, file.as_posix(), request) for file in _of_split(files, request)])


def _of_split(files: list[Path], request: Request) -> list[Path]:
    """The files with the split's name as a word in their path; if none names a split, they are all one."""
    splits: dict[str, list[Path]] = {}
    for split in dict.fromkeys((request.config.train_split, request.config.eval_split, *_USUAL_SPLITS)):
        word = re.compile(rf"(?<![a-z]){re.escape(split)}(ing)?(?![a-z])", re.IGNORECASE)
        if matches := [file for file in files if word.search(file.as_posix())]:
            splits[split] = matches
    if not splits:
        splits["train"] = files
    elif request.split not in splits and len(set().union(*splits.values())) < len(files):
        splits["(other files)"] = []  # beside data.csv, test.csv is not the only split
    return splits[request.choose_split(splits)]
