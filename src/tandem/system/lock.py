"""Keeps two processes from training in one folder, and a run from deleting a folder that another process reads."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tandem.errors import InputError
from tandem.system.storage import lacks_room

logger = logging.getLogger(__name__)

_held: set[IO[str]] = set()


def _close_in_child() -> None:
    """Close the locks in a forked child, which would otherwise keep them after its parent is killed."""
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a run folder, and make it if need be. The lock ends with the process, however that ends."""
    lock = folder / ".lock"
    is_new = not folder.exists()
    with ExitStack() as release:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = release.enter_context(lock.open("a"))
        except OSError as error:
            cause = "the disk is full" if lacks_room(error) else error.strerror
            raise InputError(f"run.dir: cannot write in {folder}: {cause}. Choose another.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _held.add(file)
            release.callback(_held.discard, file)
            taken = not os.fstat(file.fileno()).st_nlink  # its last holder has just removed it
        except BlockingIOError:
            taken = True
        except OSError:
            taken = False
            logger.warning(f"The file system of {folder} has no locks. Start only one run in it.")
        if taken:
            raise InputError(f"run.dir: another process is training in {folder}. Stop it, or choose another run.dir.")
        try:
            yield
        finally:
            if is_new and list(folder.glob("*")) == [lock]:  # a mistake leaves no folder behind
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def in_use(folder: Path, kind: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Mark a folder as being read, where the file system has locks. This writes nothing, so a kill leaves nothing."""
    with ExitStack() as release:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            release.callback(os.close, descriptor)
            fcntl.flock(descriptor, kind)
        except BlockingIOError:
            raise
        except OSError:  # the folder is gone, or its file system has no locks
            pass
        yield


def is_in_use(folder: Path) -> bool:
    """Whether any process has marked this folder with `in_use`."""
    with suppress(BlockingIOError), in_use(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return False
    return True
