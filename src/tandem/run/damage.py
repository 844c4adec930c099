"""Finds the damaged and missing files of a run folder. Checkpoints look after themselves."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tandem.monitor.reading import is_evaluation, read_metrics
from tandem.run.checksums import Checksums, first_fault
from tandem.run.record import Record


def model_fault(root: Path, name: str, recorded: Checksums) -> str | None:
    """What is wrong with `model`, `adapter` or `best`. `recorded` has checksums by paths within the run folder."""
    if not (root / name).is_dir():
        return f"{name}/ is missing"
    if expected := {file: crc for file, crc in recorded.items() if file.startswith(f"{name}/")}:
        return first_fault(root, expected)
    return _unreadable_file(root / name)


def best_fault(root: Path, last_step: int) -> str | None:
    """What is wrong with `best`, if it exists. Its eval.json has its checksums."""
    if not (root / "best").exists():
        return None
    try:
        line = json.loads((root / "best/eval.json").read_text())
        recorded = {f"best/{file}": crc for file, crc in line.get("crc32", {}).items()}
        is_beyond_the_end = line["step"] > last_step
        is_whole = isinstance(line["eval/reward"], int | float) and isinstance(line["conditions"], str)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        return "best/eval.json cannot be read"
    if is_beyond_the_end:
        return f"best/ is from step {line['step']}, and the run ends at step {last_step}"
    return model_fault(root, "best", recorded)


def lost_records(root: Path, record: Record, steps_done: int) -> Iterator[str]:
    """Name what the finished steps wrote, and is gone. None of it can be made again."""
    config = record.identity.config
    steps = range(1, steps_done + 1)
    lines = list(read_metrics(root))
    recorded = {line["step"] for line in lines if not is_evaluation(line)}
    if lacking := [step for step in steps if step not in recorded]:
        yield f"metrics.jsonl has no whole line for step {lacking[0]}{_and_others(lacking)}"
    if config.run.save_rollouts:
        with_files = range(0) if record.evals_from is None else range(record.evals_from, steps_done + 1)
        evaluated = [line["step"] for line in lines if is_evaluation(line) and line["step"] in with_files]
        for folder, saved in (("rollouts", steps), ("evals", evaluated)):
            files = (f"{folder}/step-{step:06d}.jsonl" for step in saved)
            if lost := [file for file in files if not _ends_a_line(root / file)]:
                yield f"{lost[0]} is missing or cut short{_and_others(lost)}"
    was_scored = any(line.get(config.eval.deciding_metric) is not None for line in lines)
    if config.eval.keep_best and was_scored and not (root / "best").exists():
        yield "best/ is missing"


def _unreadable_file(folder: Path) -> str | None:
    """For a model without checksums, as the first release wrote them: each file must be there, and must open."""
    if folder.name == "adapter":
        names = {"adapter_config.json", "adapter_model.safetensors"}
    else:
        names = {"config.json", "tokenizer_config.json"}
        index = folder / "model.safetensors.index.json"
        try:
            names |= set(json.loads(index.read_bytes())["weight_map"].values())
        except (OSError, ValueError, KeyError, TypeError):
            names.add(index.name if any(folder.glob("model-*-of-*")) else "model.safetensors")
    for name in sorted(names | {path.name for path in folder.glob("*.json")}):
        try:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            else:
                safe_open(folder / name, "numpy")
        except (OSError, ValueError, SafetensorError):
            return f"{folder.name}/{name} {'cannot be read' if (folder / name).exists() else 'is missing'}"
    return None


def _ends_a_line(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"
    except OSError:
        return False


def _and_others(items: list[int] | list[str]) -> str:
    return f" (and {len(items) - 1} more)" if len(items) > 1 else ""
