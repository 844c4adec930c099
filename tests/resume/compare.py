"""Compares two run folders, file by file."""

import json
import tomllib
from pathlib import Path

# Their contents depend on the time, the place or the release, so they only have to exist.
NOT_COMPARED = ("run.json", "report.html", "manifest.json", ".metadata", ".lock")
# These depend on the clock, on where the run was stopped, or on when requests reach a server.
UNSTEADY_METRICS = ("time", "tokens_processed", "engine/", "per_second", "memory")
COUNTERS = ("step", "global_step", "epoch", "num_input_tokens_seen", "position", "should_stop")


def differences(expected: Path, actual: Path) -> list[str]:
    """Names each file of `expected` that `actual` lacks, or has with other contents.

    `actual` may be from a later release, so it may have more files, and more keys in a JSON or TOML file.
    """
    found = []
    for file in sorted(path for path in expected.rglob("*") if path.is_file()):
        name = file.relative_to(expected)
        if name.parts[0] == "servers":  # their logs
            continue
        if name.parts[-2:] == ("adapter", "README.md"):  # peft's empty model card, which only 8a08b22 and earlier kept
            continue
        if not (actual / name).is_file():
            found.append(f"{name} is missing")
        elif file.name not in NOT_COMPARED and (place := _first_change(_contents(file), _contents(actual / name))):
            found.append(f"{name} differs{place.removesuffix('.')}")
    return found


def _contents(file):
    if file.suffix == ".jsonl":
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        return list(map(_steady, lines)) if file.name == "metrics.jsonl" else lines
    if file.suffix == ".toml":
        config = tomllib.loads(file.read_text())
        del config["run"]["dir"], config["model"]["revision"]  # a later release may pin the revision
        return config
    if file.suffix != ".json":
        return file.read_bytes()
    values = json.loads(file.read_text())
    if file.name == "state.json":  # the batches' form may differ; a run that resumes from them shows them in rollouts/
        return {name: values[name] for name in COUNTERS} | {"batches": len(values["batches"])}
    if file.name == "tokenizer_config.json":  # these say how it was loaded, and only earlier releases saved them
        return {name: value for name, value in values.items() if name not in ("is_local", "local_files_only")}
    if file.name == "adapter_config.json" and isinstance(values["target_modules"], list):
        return values | {"target_modules": sorted(values["target_modules"])}  # earlier releases wrote any order
    if file.name == "eval.json":
        return _steady(values) | {"crc32": None, "conditions": None}
    return values


def _steady(line):
    return {name: value for name, value in line.items() if not any(part in name for part in UNSTEADY_METRICS)}


def _first_change(expected, actual):
    """Where `actual` first departs from `expected`, such as " [3][reward]."; None if it does not."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        pairs = [(key, value, actual.get(key, ...)) for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = list(zip(range(len(expected)), expected, actual, strict=True))
    else:
        return None if expected == actual else "."
    return next((f" [{key}]{place.lstrip()}" for key, *both in pairs if (place := _first_change(*both))), None)
