"""Reads a run folder back, which may belong to a live run or to one that was killed in mid-line."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tandem.types import Metrics

IMAGES = Path("rollouts/images")  # in a run folder; it has those of evals/ too
STEP_FILE = re.compile(r"step-(\d+)\.jsonl")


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


def numbers(line: Metrics) -> dict[str, float]:
    """Keep the values that can be drawn, which are the finite numbers."""
    return {name: value for name, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}


def gap_of(line: Metrics) -> float | None:
    """Return a step's gap between generator and trainer: on its samples or, if those are older, on the probe."""
    gap = line.get("logprob_gap/max")
    return line.get("logprob_gap/probe") if gap is None else gap


def step_files(folder: Path) -> dict[int, str]:
    """List the names of the files in rollouts/ or evals/, by step."""
    matches = map(STEP_FILE.fullmatch, os.listdir(folder) if folder.is_dir() else [])  # noqa: PTH208
    return {int(match[1]): match[0] for match in matches if match}
