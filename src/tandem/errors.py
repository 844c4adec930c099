"""The errors Tandem raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TandemError(Exception):
    """The run cannot go on. Exit status 1."""


class InputError(TandemError, ValueError):
    """A mistake in the config, the data or a reward function. Exit status 2."""


class OutOfMemory(TandemError):
    """It may strike one rank alone, so the ranks cannot be asked to save afterwards."""


class Unsupported(Exception):
    """A model cannot run in the way that was tried. The message is a clause, such as "it has recurrent layers"."""


@contextmanager
def if_out_of_memory(doing: str, advice: str) -> Iterator[None]:
    """Turn a failed allocation in the block into an `OutOfMemory` that gives this advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        refused = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not refused and not isinstance(error, MemoryError):
            raise
        raise OutOfMemory(f"Out of memory while {doing}. {advice}") from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, with a leading space; empty if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""
