"""What of a run goes into the page: all its metrics, and the samples of as many steps as fit."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from tandem.monitor.reading import lines_of, numbers, records
from tandem.monitor.report.blocks import Blocks

LINES_PER_BLOCK = 200
LATEST_STEPS = 10
STRIDES = (10_000, 5000, 1000, 500, 100, 50, 10, 5, 1)
ROLLOUT_FILE = re.compile(r"step-(\d+)\.jsonl")
SHOWN = ("group", "source", "prompt", "completion", "finish_reason", "reward", "rewards", "advantage", "extras")


def add_metrics(blocks: Blocks, run_dir: Path) -> list[str]:
    """Add a run's metrics, and return the names of their blocks in order."""
    lines = lines_of(run_dir / "metrics.jsonl")
    chunks = (lines[start : start + LINES_PER_BLOCK] for start in range(0, len(lines), LINES_PER_BLOCK))
    return [blocks.add(b"\n".join(chunk), partial(_columns, chunk)) for chunk in chunks]


def add_samples(blocks: Blocks, run_dir: Path, budget: int, only: range | None) -> dict[int, str | None]:
    """Add a run's samples, up to `budget` bytes. Returns each step's block by name, or None where it is left out."""
    files = rollout_files(run_dir)
    names: dict[int, str | None] = dict.fromkeys(sorted(files))
    for step in _by_interest(list(names)) if only is None else filter(only.__contains__, files):
        if only is None and budget <= 0:
            break
        path = run_dir / "rollouts" / files[step]
        try:
            status = path.stat()
        except FileNotFoundError:  # a resuming run has just dropped it
            continue
        stamp = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
        names[step] = name = blocks.add(stamp, partial(_samples, path))
        budget -= blocks.size(name)
    return names


def rollout_files(run_dir: Path) -> dict[int, str]:
    """List the names of the files in rollouts/, by step."""
    folder = run_dir / "rollouts"
    matches = map(ROLLOUT_FILE.fullmatch, os.listdir(folder) if folder.is_dir() else [])  # noqa: PTH208
    return {int(match[1]): match[0] for match in matches if match}


def _by_interest(steps: list[int]) -> list[int]:
    """The ends of the run, then ever less round numbers, so that the choice changes little as the run grows."""
    newest_first = steps[::-1]
    rounder = [step for stride in STRIDES for step in newest_first if step % stride == 0]
    return list(dict.fromkeys([*steps[-1:], *steps[:1], *newest_first[:LATEST_STEPS], *rounder]))


def _columns(lines: list[bytes]) -> dict[str, tuple[list[float], list[float]]]:
    """For each metric, its steps and its values."""
    columns: dict[str, tuple[list[float], list[float]]] = {}
    for line in map(numbers, records(lines)):
        if (step := line.pop("step", None)) is not None:
            for name, value in line.items():
                steps, values = columns.setdefault(name, ([], []))
                steps.append(step)
                values.append(float(f"{value:.6g}"))
    return columns


def _samples(path: Path) -> list[dict[str, Any]]:
    return [
        {**{name: line[name] for name in SHOWN if name in line}, "tokens": len(line.get("completion_ids") or ())}
        for line in records(lines_of(path))
    ]
