"""Reads a run folder back, which may belong to a live run or to one that was killed in mid-line."""

import json
import math
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tandem.types import Metrics

SECRET_NAME = re.compile(r"\.args\.(.*[._-])?((api)?key|token|secret|password|authorization)$", re.IGNORECASE)
URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
HIDDEN = "***"


def lines_of(path: Path) -> list[bytes]:
    """Read a file's lines. A missing file has none."""
    try:
        return path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []


def records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Parse the lines that are whole JSON objects, and pass over the others."""
    for line in lines:
        try:
            record = json.loads(line, parse_constant=lambda _: None)
        except ValueError:
            continue
        if isinstance(record, dict):
            yield record


def read_metrics(run_dir: Path) -> Iterator[Metrics]:
    """Yield the lines of metrics.jsonl."""
    return (line for line in records(lines_of(run_dir / "metrics.jsonl")) if type(line.get("step")) is int)


def is_evaluation(line: Metrics) -> bool:
    """Whether a line of metrics.jsonl is an evaluation's. Such a line has nothing of a training step."""
    return all(name == "step" or name.startswith("eval/") for name in line)


def numbers(line: Metrics) -> dict[str, float]:
    """Keep the values that can be drawn, which are the finite numbers."""
    return {name: value for name, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}


def gap_of(line: Metrics) -> float | None:
    """Return a step's gap between generator and trainer: on its samples or, if those are older, on the probe."""
    gap = line.get("logprob_gap/max")
    return line.get("logprob_gap/probe") if gap is None else gap


def read_settings(run_dir: Path) -> dict[str, Any]:
    """Read the saved config by dotted key, with secrets hidden.

    It is not checked, as another release may have written it.
    """
    try:
        return dict(_flatten(tomllib.loads((run_dir / "config.toml").read_text(encoding="utf-8"))))
    except (OSError, ValueError):
        return {}


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else name)
    elif SECRET_NAME.search(key):
        yield key, HIDDEN
    elif numbers({key: value}):
        yield key, value
    else:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        yield key, URL_LOGIN.sub(HIDDEN, text)
