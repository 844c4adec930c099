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


def cell(row: Mapping[str, Any], name: str) -> Any:
    """The value under `name` or else the nearest spelling of it; None if there is none."""
    if name in row:
        return row[name]
    for spell in (str.strip, plain):
        for key in row:
            if spell(key) == spell(name):
                return row[key]
    return None
