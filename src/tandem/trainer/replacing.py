"""Replaces a saved model in a folder that may hold other things too, such as a script's `output_dir`."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tandem.system.storage import flush

INDEX = "model.safetensors.index.json"


@contextmanager
def replacing(folder: Path, outdated: Iterable[str]) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` once all are on the disk.

    `outdated` are patterns of earlier files, which are removed if no new one takes their place.
    """
    new = folder / ".partial"
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        yield new
        names = [file.relative_to(new) for file in new.rglob("*") if file.is_file()]
        for name in names:
            flush(new / name)
    except BaseException:
        shutil.rmtree(new, ignore_errors=True)
        raise
    earlier = {file for pattern in outdated for file in folder.glob(pattern)}
    if (new / INDEX).exists():  # it goes first and comes last, so that old and new shards never load as one model
        (folder / INDEX).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name.name == INDEX):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(folder / name)
    for file in earlier - {folder / name for name in names}:
        file.unlink(missing_ok=True)
    shutil.rmtree(new)
    flush(folder)
