"""The checkpoints on disk: their format, their checksums, and which one to go on from."""

import json
import logging
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.system.digest import to_json
from tandem.system.storage import recover, remove, write_folder

logger = logging.getLogger(__name__)

FORMAT = 1  # of checkpoints and run.json. A later release must still read it: see tests/resume/format-1.
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors"

Checkpoint = tuple[dict[str, Any], Path]  # the state, and the folder of the tensors


def check_format(values: dict[str, Any], file: Path) -> None:
    """Raise InputError if a file was written in a newer format than this release reads."""
    if values["format"] > FORMAT:
        raise InputError(f"{file} has format {values['format']}, and this Tandem reads up to {FORMAT}. Upgrade it.")


class Checkpoints:
    """The checkpoints of one run, of which the newest `keep` are kept."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self.keep = path, keep

    def save(self, step: int, state: dict[str, Any], write_tensors: Callable[[Path], None]) -> None:
        def write(folder: Path) -> None:
            write_tensors(folder / TENSORS)
            (folder / STATE).write_text(to_json(state))
            (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "crc32": _checksums(folder)}, indent=1))

        write_folder(self.path / f"step-{step:06d}", write)
        for old in self._all()[: -self.keep]:
            remove(old)

    def newest(self) -> Checkpoint | None:
        """The newest that is intact. Damaged ones are renamed, not deleted."""
        for leftover in list(self.path.glob(".step-*.*")):
            recover(self.path / leftover.stem.removeprefix("."))
        damaged: dict[Path, str] = {}
        for folder in reversed(self._all()):
            if fault := _fault(folder):
                damaged[folder] = fault
                continue
            for path, fault in damaged.items():
                aside = path.with_name(f"damaged-{path.name}")
                shutil.rmtree(aside, ignore_errors=True)
                logger.warning(f"{path} is damaged: {fault}. It is now {path.rename(aside).name}; using {folder.name}.")
            return json.loads((folder / STATE).read_text()), folder / TENSORS
        if damaged:
            faults = "; ".join(f"{path.name}: {fault}" for path, fault in damaged.items())
            raise TandemError(f"Every checkpoint in {self.path} is damaged ({faults}). Restore one, or pass --restart.")
        return None

    def _all(self) -> list[Path]:
        numbered = (path for path in self.path.glob("step-*") if path.name.removeprefix("step-").isdecimal())
        return sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))


def _fault(folder: Path) -> str | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        check_format(manifest, folder / MANIFEST)
        expected = dict(manifest["crc32"])
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    try:
        found = _checksums(folder)
    except OSError as error:
        return str(error)
    wrong = next((name for name, checksum in expected.items() if found.get(name) != checksum), None)
    return wrong and f"{wrong} {'has changed' if wrong in found else 'is missing'}"


def _checksums(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    with ThreadPoolExecutor(8) as pool:
        return {str(path.relative_to(folder)): crc for path, crc in zip(files, pool.map(_crc32, files), strict=True)}


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
