"""What of a run goes into the page: all its metrics, and the samples of as many steps and evaluations as fit."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.monitor.reading import IMAGES, lines_of, numbers, records, step_files
from tandem.monitor.report.blocks import Blocks
from tandem.system.images import data_url, thumbnail
from tandem.system.terminal import message_text
from tandem.types import ImageFile

LINES_PER_BLOCK = 200
LATEST_STEPS = 10
THUMBNAIL_SIDE = 160
THUMBNAILS_PER_FILE = 256  # about 1.5 MB, since the first and the last file are in the page whatever its budget
STRIDES = (10_000, 5000, 1000, 500, 100, 50, 10, 5, 1)
SHOWN = ("group", "source", "prompt", "finish_reason", "reward", "rewards", "advantage", "failure", "skipped")


def add_metrics(blocks: Blocks, run_dir: Path) -> list[str]:
    """Add a run's metrics, and return the names of their blocks in order."""
    lines = lines_of(run_dir / "metrics.jsonl")
    chunks = (lines[start : start + LINES_PER_BLOCK] for start in range(0, len(lines), LINES_PER_BLOCK))
    return [blocks.add(b"\n".join(chunk), partial(_columns, chunk)) for chunk in chunks]


def add_samples(blocks: Blocks, folder: Path, budget: int, only: range | None) -> dict[int, str | None]:
    """Add the files of rollouts/ or evals/: the first and the last, and others up to `budget` bytes.

    Returns each step's block by name, or None where it is left out.
    """
    files = step_files(folder)
    names: dict[int, str | None] = dict.fromkeys(sorted(files))
    if only is None:
        chosen = _by_interest(list(names))
    else:  # the first evaluation is what the others are compared with
        chosen = [step for index, step in enumerate(names) if step in only or (not index and folder.name == "evals")]
    for index, step in enumerate(chosen):
        if only is None and budget <= 0 and index >= 2:
            break
        path = folder / files[step]
        try:
            status = path.stat()
        except FileNotFoundError:  # a resuming run has just dropped it
            continue
        stamp = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
        names[step] = name = blocks.add(stamp, partial(_samples, path))
        budget -= blocks.size(name)
    return names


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
                values.append(float(f"{value:.10g}" if "reward" in name else f"{value:.6g}"))
    return columns


def _samples(path: Path) -> list[dict[str, Any]]:
    """Each image is with the first sample that has it. The others name it."""
    samples = list(map(_sample, records(lines_of(path))))
    seen: set[str] = set()
    for sample in samples:
        for name in sample.get("images", ()):
            if name not in seen and len(seen) < THUMBNAILS_PER_FILE:
                seen.add(name)
                sample.setdefault("thumbnails", {})[name] = _thumbnail(path.parents[1] / IMAGES / Path(name).name)
    return samples


def _thumbnail(path: Path) -> str | None:
    try:
        return data_url(thumbnail(ImageFile.of(path.read_bytes()), THUMBNAIL_SIDE))
    except (OSError, InputError):  # the user may have deleted the images to make room
        return None


def _sample(line: dict[str, Any]) -> dict[str, Any]:
    sample = {name: line[name] for name in SHOWN if name in line}
    branches = [line, *(line.get("forks") or ())]
    sample["tokens"] = sum(
        len(branch.get("completion_ids") or ()) - (branch.get("logprobs") or []).count(None) for branch in branches
    )
    if any(branch.get("spans") for branch in branches):
        sample["branches"] = [branch.get("spans") or [] for branch in branches]
    else:
        sample["completion"] = line.get("completion") or ""
    if any("token_texts" in branch for branch in branches):
        sample["shades"] = [_shades(branch) for branch in branches]
    if images := [image["file"] for branch in branches for image in branch.get("images", ())]:
        sample["images"] = list(dict.fromkeys(images))
        sample["promptImages"] = [
            each["file"] for each in line.get("images", ()) if each["start"] < len(line["prompt_ids"])
        ]
    calls = line.get("tool_calls", [])
    # Earlier releases did not list an episode's calls, so there the number is known only if it is 0.
    if calls or ("spans" in line and not any(each.get("role") == "tool" for each in line.get("messages") or ())):
        sample["calls"] = len(calls)
        sample["faults"] = [call for call in calls if call["status"] != "ok" or not call["shown"]]
    if _is_chat(line.get("chat")):
        sample["chat"] = _shown(line["chat"])
    for name in ("columns", "extras"):
        if line.get(name):
            sample[name] = [[key, _shown(value)] for key, value in line[name].items()]
    return sample


def _shades(branch: dict[str, Any]) -> list[tuple[str, float | None]]:
    """Each token's text and advantage. One that was not sampled has none."""
    pairs = zip(branch.get("token_texts", ()), branch.get("advantages", ()), strict=False)
    return [(text, advantage and float(f"{advantage:.3g}")) for text, advantage in pairs]


def _shown(value: Any) -> str | list[list[str]]:
    """A chat as pairs of a role and a text. Anything else as text, because JavaScript would round a long integer."""
    if _is_chat(value):
        return [[str(message["role"]), message_text(message)] for message in value]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)
