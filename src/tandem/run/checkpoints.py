"""The checkpoints on disk: their format, and which one to resume from."""

import json
import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.run.checksums import checksums, first_fault
from tandem.run.migration import FORMAT, check_format, upgrade_state
from tandem.system.lock import is_in_use
from tandem.system.storage import recover, remove, write_folder

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
STATE = "state.json"
TENSORS = "tensors"

Checkpoint = tuple[dict[str, Any], Path]  # the state, and the folder of the tensors


class Checkpoints:
    """The `checkpoints` folder of a run, which has a folder for each saved step."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self.keep = keep

    def save(self, step: int, state: str, write_tensors: Callable[[Path], object]) -> None:
        """Write a checkpoint, whole or not at all. `state` is JSON."""

        def write(folder: Path) -> None:
            write_tensors(folder / TENSORS)
            (folder / STATE).write_text(state)
            (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "crc32": checksums(folder)}, indent=1))

        write_folder(self.path / f"step-{step:06d}", write)

    def remove_old(self) -> None:
        """Delete all but the newest `keep`, which always includes the one just written, and any that is being read."""
        for old in list(self.by_step().values())[: -max(1, self.keep)]:
            if not is_in_use(old):
                remove(old)

    def newest(self, before: float = math.inf) -> Checkpoint | None:
        """Open the newest intact checkpoint of a step below `before`. Damaged ones are renamed, not deleted."""
        for leftover in list(self.path.glob(".step-*.*")):
            recover(self.path / leftover.stem.removeprefix("."))
        damaged: dict[Path, str] = {}
        for folder in reversed([folder for step, folder in self.by_step().items() if step < before]):
            if fault := fault_of(folder):
                damaged[folder] = fault
                continue
            for path, fault in damaged.items():
                aside = path.with_name(f"damaged-{path.name}")  # so that it is neither resumed nor deleted
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
                logger.warning(f"{path} is damaged: {fault}. It is now {aside.name}; using {folder.name}.")
            return open_intact(folder)
        if damaged:
            faults = "; ".join(f"{path.name}: {fault}" for path, fault in damaged.items())
            raise TandemError(f"Every checkpoint in {self.path} is damaged ({faults}). Restore one, or pass --restart.")
        return None

    def by_step(self) -> dict[int, Path]:
        """The folder of each kept checkpoint, the oldest first."""
        numbered = ((folder.name.removeprefix("step-"), folder) for folder in self.path.glob("step-*"))
        return dict(sorted((int(step), folder) for step, folder in numbered if step.isdecimal()))


def read_checkpoint(folder: Path) -> Checkpoint:
    """Open one checkpoint, wherever it lies. Raises InputError if it is damaged."""
    if fault := fault_of(folder):
        raise InputError(f"The checkpoint {folder} is damaged: {fault}. Choose another.")
    return open_intact(folder)


def open_intact(folder: Path) -> Checkpoint:
    """Open a checkpoint in which `fault_of` has found nothing."""
    version = json.loads((folder / MANIFEST).read_text())["format"]
    return upgrade_state(json.loads((folder / STATE).read_text()), version, folder), folder / TENSORS


def fault_of(folder: Path) -> str | None:
    """Say what is wrong with a checkpoint, if anything."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        check_format(manifest, folder / MANIFEST)
        expected = {STATE: -1, **manifest["crc32"]}  # a manifest that lists nothing vouches for nothing
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    return first_fault(folder, expected)
