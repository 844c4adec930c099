"""Reads a run's settings for the report and the trackers: by dotted key, and with the free-form ones hidden."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.monitor.reading import numbers
from tandem.system.redaction import redact


def read_settings(run_dir: Path) -> dict[str, Any]:
    """Read the saved config by dotted key, as others may see it."""
    return {key: shown(key, value) for key, value in read_config(run_dir / "config.toml").items()}


def read_config(file: Path) -> dict[str, Any]:
    """Read a saved config by dotted key, secrets and all. It is not checked, as another release may have written it."""
    try:
        return dict(_flatten(tomllib.loads(file.read_text(encoding="utf-8"))))
    except (OSError, ValueError):
        return {}


def shown(key: str, value: Any) -> bool | float | str:
    """Return a setting's value as a number or as text, with what may be secret hidden."""
    value = redact(key, value)
    is_plain = isinstance(value, str) or numbers({key: value})
    return value if is_plain else json.dumps(value, ensure_ascii=False, default=str)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else name)
    else:
        yield key, value
