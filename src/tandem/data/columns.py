"""Column names, which match whatever their case and spacing."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

Row = dict[str, Any]


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """The name as a reward function would spell it: " Ground Truth " is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", name.strip()).lower()


def spellings(names: Iterable[str]) -> list[str]:
    """Each name as written and in its plain form, so that a reward may ask for either."""
    return list(dict.fromkeys(spelling for name in names for spelling in (name.strip(), plain(name))))


def cells(row: Mapping[str, Any], names: Iterable[str]) -> Row:
    """The value under each name, or else under the nearest spelling of it; None if there is none."""
    return {name: row[name] if name in row else row.get(_nearest(name, tuple(row))) for name in names}


@lru_cache(maxsize=4096)
def _nearest(name: str, columns: tuple[str, ...]) -> str:
    """The first column that differs from the name only in spaces, or else in spelling. Failing that, the name."""
    return next((column for form in (str.strip, plain) for column in columns if form(column) == form(name)), name)


def cell(row: Mapping[str, Any], name: str) -> Any:
    """One value, found as by `cells`. A dotted name such as `extra_info.question` reaches into a column of objects."""
    value = cells(row, [name])[name]
    column, dot, key = name.partition(".")
    if value is None and dot and isinstance(inner := cell(row, column), Mapping):
        return cell({str(label): item for label, item in inner.items()}, key)
    return value
