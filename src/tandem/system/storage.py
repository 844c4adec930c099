"""Files and folders that appear whole or not at all, even if the machine loses power."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from tandem.errors import TandemError


class CannotWrite(TandemError):
    """A file or folder could not be written. What was there before is intact."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write this path into a `CannotWrite` that names the fix."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        raise CannotWrite(
            f"Cannot write {path}: {'the disk is full' if full else error}. What was saved before is intact. "
            "Make room, and run the same command again."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Replace a text file atomically. Raises CannotWrite."""
    with writing(path):
        replace_file(path, [text])


def replace_file(path: Path, parts: Iterable[str]) -> None:
    """Replace a text file atomically. Raises OSError.

    Two processes may do so at once. The first to finish clears away the other's attempt, and any that a kill left.
    """
    partial = _beside(path, f"partial-{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(parts)
        with suppress(FileNotFoundError):
            flush(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for leftover in path.parent.iterdir():
        if leftover.name.startswith(_beside(path, "partial").name):
            leftover.unlink(missing_ok=True)


def write_folder(path: Path, write: Callable[[Path], object]) -> None:
    """Replace a folder atomically. `write` fills a new one, which then takes the place of any at `path`."""
    partial = _beside(path, "partial")
    old = _beside(path, "old")
    try:
        with writing(path):
            partial.mkdir(parents=True)
            write(partial)
            for file in (*partial.rglob("*"), partial):
                flush(file)
            if path.exists():
                path.rename(old)
            partial.rename(path)
            flush(path.parent)
    finally:
        recover(path)


def recover(path: Path) -> None:
    """Clear up after a `write_folder` or a `remove` that was cut short."""
    if _beside(path, "old").exists() and not path.exists():
        _beside(path, "old").rename(path)
    for kind in ("partial", "old"):
        shutil.rmtree(_beside(path, kind), ignore_errors=True)


def remove(path: Path) -> None:
    """Remove a folder. It is renamed first, so that half a folder is never taken for a whole one."""
    shutil.rmtree(path.rename(_beside(path, "partial")))


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot do it for a folder
            raise
    finally:
        os.close(descriptor)


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")
