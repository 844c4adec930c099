"""Files and folders that appear whole or not at all, even if the machine loses power."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from tandem.errors import TandemError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CannotWrite(TandemError):
    """A file or folder could not be written. What was there before is intact."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write this path into a `CannotWrite` that names the fix."""
    try:
        yield
    except TandemError:
        raise
    except Exception as error:
        if not lacks_room(error) and not isinstance(error, OSError | SafetensorError):
            raise
        raise _cannot_write(str(path), error) from error


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Turn a full disk anywhere in the block into a `CannotWrite`. `folder` is where the block does most writing."""
    try:
        yield
    except TandemError:
        raise
    except Exception as error:
        if not lacks_room(error):
            raise
        raise _cannot_write(getattr(error, "filename", None) or f"in {folder}", error) from error


def lacks_room(error: BaseException | None) -> str | None:
    """Return the system's words if this error, or one behind it, is from a full disk, a quota or a size limit."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return os.strerror(error.errno)
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    """Replace a text file atomically. Only its owner may read a `private` one. Raises CannotWrite."""
    with writing(path):
        replace_file(path, [text], private=private)


def replace_file(path: Path, parts: Iterable[str], *, private: bool = False) -> None:
    """Replace a text file atomically. Raises OSError.

    Two processes may do so at once. The first to finish clears away the other's attempt, and any that a kill left.
    """
    partial = _beside(path, f"partial-{os.getpid()}")
    try:
        partial.touch(0o600 if private else 0o666)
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
            recover(path)  # an earlier write may have been killed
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


def _cannot_write(place: str, error: Exception) -> CannotWrite:
    words = lacks_room(error)
    cause = f"the disk is full, or a limit is reached ({words})" if words else error
    fix = "Make room" if words else "Correct that"
    return CannotWrite(
        f"Cannot write {place}: {cause}. What was saved before is intact. {fix}, and run the same command again."
    )


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")
