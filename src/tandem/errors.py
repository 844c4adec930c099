"""The errors Tandem raises on purpose. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Also the marks that break a line or reverse the rest of it.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Write out control characters as escapes, so that a terminal does not act on them."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class TandemError(Exception):
    """The run cannot go on. Exit status 1."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a model or a tool

    @property
    def config_keys(self) -> list[str]:
        """The config keys that it is about. By convention its message has a line "section.key: ..." for each."""
        return re.findall(r"^ *(\w+(?:\.\w+)+): ", str(self), re.MULTILINE)


class InputError(TandemError, ValueError):
    """A mistake in the config, the data or a reward function. Exit status 2."""


class OutOfMemory(TandemError):
    """An allocation failed. With several ranks no checkpoint follows, because they may be out of sync."""


class Diverged(TandemError):
    """The weights are of no use any more, and must not be saved."""


class NotFinite(TandemError):
    """A loss or a gradient is not finite. The weights are saved, but earlier checkpoints are kept too."""


class Skip(Exception):
    """Raise this in a reward, a tool, an agent or an environment to leave a sample out of the baseline and the loss.

    It is for faults that are not the model's, such as a service that is down.
    """


class CannotShowImages(InputError):
    """The model, its chat template or the generator takes no images. No sample is to blame for that."""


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
