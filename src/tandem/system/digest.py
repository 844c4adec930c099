"""Writes users' values as JSON and as digests, which are the same in every process."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any


def digest(parts: Iterable[Any]) -> str:
    """Hash some values, as JSON unless they are bytes."""
    summary = hashlib.sha256()
    for part in parts:
        summary.update(part if isinstance(part, bytes) else to_json(part).encode())
    return summary.hexdigest()[:32]


def to_json(value: Any) -> str:
    """Write any value as JSON. What JSON cannot hold becomes text."""
    try:
        return json.dumps(value, default=_as_text)
    except TypeError:
        return json.dumps(_with_text_keys(value), default=_as_text)


def _as_text(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(to_json, value))
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key if isinstance(key, str) else to_json(key): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list | tuple) else value
