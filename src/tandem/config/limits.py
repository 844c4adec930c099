"""The limits on a config as a whole. Those of each number are in its type."""

from collections.abc import Iterator, Mapping
from typing import Any

from tandem.errors import InputError

MAX_BYTES = 2**20
MAX_NESTING = 32
MAX_VALUES = 100_000
MAX_DIGITS = 300
TOO_DEEP = f"lists or sections are nested over {MAX_NESTING} deep. Flatten them."


def leaves(values: Any) -> Iterator[tuple[str, Any]]:
    """Each value that is no list or section, with its dotted key. Refuses those that no later step could handle."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), values)]
    count = 0
    while pending:
        path, value = pending.pop()
        key = ".".join(path)
        if len(path) > MAX_NESTING:
            raise InputError(f"{'.'.join(path[:4])}: {TOO_DEEP}")
        if isinstance(value, (Mapping, list, tuple)):
            count += len(value)
            if count > MAX_VALUES:  # YAML's aliases can make millions of a few lines
                raise InputError(f"{key}: a config holds at most {MAX_VALUES:,} values. Move them to the data.")
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending.extend(((*path, str(name)), item) for name, item in items)
        elif isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
            raise InputError(f"{key}: the number has over {MAX_DIGITS} digits. Shorten it, or put it in quotes.")
        elif not _is_unicode(key + value if isinstance(value, str) else key):
            raise InputError(f"{key!a}: the text has half of a character. Write the character itself, in UTF-8.")
        else:
            yield key, value


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
