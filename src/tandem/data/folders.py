"""Chooses the files of one split in a folder, by their names."""

import logging
import re
from pathlib import Path

from tandem.data.files import FORMATS, file_format
from tandem.data.request import DataRequest
from tandem.errors import InputError

logger = logging.getLogger(__name__)

_METADATA = ("dataset_info.json", "dataset_infos.json")


def files_of_split(folder: Path, request: DataRequest) -> list[Path]:
    """The files to read, relative to `folder`. If no file names a split, they are all one."""
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if file_format(path) and path.is_file())
    files = [file for file in files if file.name not in _METADATA and not re.search(r"(^|/)\.", file.as_posix())]
    if not files:
        raise InputError(f"{request.key}: {folder} holds no data file. Add one ending in {', '.join(FORMATS)}.")

    named = {file: _splits_named(file, request.split_names) for file in files}
    unnamed = [file for file in files if not named[file]]
    splits = {split: [file for file in files if split in named[file]] for split in request.split_names}
    splits = {split: members for split, members in splits.items() if members} or {"train": files}
    if request.split not in splits and 0 < len(unnamed) < len(files):
        splits["(other files)"] = []  # beside data.csv, test.csv is not the only split
    chosen = splits[request.choose_split(splits)]

    training = {request.config.train_split, "train"}
    others = request.other_locations
    for file in chosen:
        if request.config.train_split in named[file] and named[file] - training:
            raise InputError(
                f"{request.key}: {file} names the splits {' and '.join(map(repr, sorted(named[file])))}, "
                "so it could be trained on and evaluated on. Rename it, or name the files in data.train and data.eval."
            )
        inside_other = any(str(folder / part) in others for part in (file, *file.parents[:-1]))
        if inside_other and request.split not in named[file]:
            raise InputError(
                f"{request.key}: {file} would be in both data.train and data.eval. Move it out of {folder}, "
                "or put the name of its split in the name of each file."
            )
    if 0 < len(unnamed) < len(files):
        logger.warning(
            "%s: %d file(s) in %s name no split and are not read (the first: %s).",
            *(request.key, len(unnamed), folder, unnamed[0]),
        )
    return chosen


def _splits_named(file: Path, splits: list[str]) -> set[str]:
    """The splits that a path names. A whole name (`test/`, `train-01.csv`) counts before a word in a longer one."""
    by_length = sorted(splits, key=len, reverse=True)
    word = rf"(?<![a-z])({'|'.join(map(re.escape, by_length))})(?:ing)?(?![a-z])"
    for pattern in (rf"(?:^|(?<=/)){word}(?=[./]|[-_]?\d)", word):
        if found := {name.lower() for name in re.findall(pattern, file.as_posix(), re.IGNORECASE)}:
            return {split for split in splits if split.lower() in found}
    return set()
