"""The errors Tandem raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class TandemError(Exception):
    """The run cannot go on. Exit status 1."""


class InputError(TandemError, ValueError):
    """A mistake in the config, the data or a reward function. Exit status 2."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, with a leading space; empty if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""
