"""What makes each run what it is: its settings, its data and reward code, and the changes that it accepted."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tandem.monitor.reading import lines_of, records, step_files
from tandem.monitor.settings import read_config, shown
from tandem.system.digest import digest


def read_record(run_dir: Path) -> dict[str, Any]:
    """Read run.json, without checking it."""
    try:
        record = json.loads((run_dir / "run.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def compared_settings(run_dirs: Sequence[Path]) -> list[dict[str, Any]]:
    """Each run's settings. Secrets and digests that differ get numbers, which tell nothing more of them."""
    configs = [read_config(folder / "config.toml") for folder in run_dirs]
    settings = [{key: shown(key, value) for key, value in config.items()} for config in configs]
    for key in {key for config in configs for key in config}:
        versions = _versions([config.get(key) for config in configs])
        if len({str(each.get(key)) for each in settings}) < max(versions):
            for each, version in zip(settings, versions, strict=True):
                if key in each:
                    each[key] = f"{each[key]} (version {version})"

    digests = [_digests(folder) for folder in run_dirs] if len(run_dirs) > 1 else []
    for key in dict.fromkeys(key for each in digests for key in each):
        known = [(own, each[key]) for own, each in zip(settings, digests, strict=True) if key in each]
        versions = _versions([value for _, value in known])
        # A reward that a run lacks is a difference. Held-out data that it has not saved is just unknown.
        if max(versions) > 1 or (key.startswith("rewards.") and len(known) < len(list(filter(None, digests)))):
            for (own, _), version in zip(known, versions, strict=True):
                own[_title(key)] = f"version {version}"
    return settings


def accepted_changes(run_dir: Path) -> list[str]:
    """A sentence for each time that the run went on with --accept-changes."""
    record = read_record(run_dir)
    latest = record.get("revision", 0)
    sentences = []
    for revision, noted in record.get("accepted", {}).items():
        old = read_config(run_dir / f"config-{revision}.toml")
        new = read_config(run_dir / ("config.toml" if int(revision) == latest else f"config-{int(revision) + 1}.toml"))
        keys = [key for key in {**old, **new} if old and new and old.get(key) != new.get(key)]
        changes = [f"{key}: {shown(key, old.get(key, 'unset'))} → {shown(key, new.get(key, 'unset'))}" for key in keys]
        sentences.append(f"After step {noted['step']}: {'; '.join([*changes, *map(_title, noted['digests'])])}")
    return sentences


def _digests(run_dir: Path) -> dict[str, str]:
    digests = dict(read_record(run_dir).get("digests", {}))
    if files := step_files(run_dir / "evals"):
        lines = records(lines_of(run_dir / "evals" / files[max(files)]))
        rows = {line.get("group"): [line.get("prompt"), line.get("columns")] for line in reversed(list(lines))}
        digests["data.eval"] = digest(rows.values())
    return digests


def _title(key: str) -> str:
    return f"{key} ({'code, weight or args' if key.startswith('rewards.') else 'contents'})"


def _versions(values: list[Any]) -> list[int]:
    """Number the values from 1, with the same number for equal ones."""
    texts = list(map(str, values))
    distinct = list(dict.fromkeys(texts))
    return [distinct.index(text) + 1 for text in texts]
