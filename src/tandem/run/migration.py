"""Reads what earlier releases stored. No other module knows about any format but the present one.

Each function takes a file's values and returns them in the present format. Nothing is written here: a run's files
change only when it resumes, and its checkpoints never do. The fixtures in tests/resume hold each format to this.
"""

import datetime
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.config.adapters import adapter_folder, adapter_settings, lineage
from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.run.identity import ADAPTER_SETTINGS, Identity
from tandem.run.stored_batches import batch_from_format_1
from tandem.system.digest import digest
from tandem.types import Metrics

FORMAT = 2  # of run.json and checkpoints
CODE_KEYS = ("rewards.", "rollout.", "algorithm.")


def check_format(values: dict[str, Any], file: Path) -> None:
    """Raise InputError if a later release wrote these values, in a format that this one cannot read."""
    if values["format"] > FORMAT:
        raise InputError(f"{file} has format {values['format']}, and this Tandem reads up to {FORMAT}. Upgrade it.")


def upgrade_record(values: dict[str, Any], now: Identity | None) -> dict[str, Any]:
    """Upgrade run.json. What format 1 did not record is taken from `now`, and `notices` tell the user what differs."""
    if values["format"] == FORMAT:
        return values
    started = values.get("started") or datetime.datetime.now().astimezone()
    values = values | {"started": started, "notices": []}
    if now is None:
        return values
    digests = dict(values["digests"])
    if "model.name" in now.digests and digests.get("model.name") == _weights_digest(now.config.model):
        digests["model.name"] = now.digests["model.name"]
    unrecorded = [key for key in now.digests if key == "data.eval" or (key.startswith(CODE_KEYS) and "(" in key)]
    for key in unrecorded:
        digests[key] = now.digests[key]
        if (whole := key.partition(" (")[0]) not in now.digests:  # its digest was made in another way
            digests.pop(whole, None)
    if unrecorded:
        values["notices"].append(f"A change to these cannot be noticed this once: {', '.join(unrecorded)}.")
    return values | {"digests": digests}


def upgrade_state(values: dict[str, Any], version: int, checkpoint: Path) -> dict[str, Any]:
    """Upgrade the state.json of a checkpoint, whose manifest gives its format's `version`."""
    if version == FORMAT:
        return values
    if "cut_short" not in values:  # the counters tell, unless the updates of a step may have changed
        record = json.loads((checkpoint.parents[1] / "run.json").read_bytes())
        algorithm = record["config"]["algorithm"]
        whole = values["step"] * algorithm["iterations"] * algorithm["updates_per_batch"]
        values["cut_short"] = not record["revision"] and not values["should_stop"] and values["global_step"] < whole
    return values | {"batches": list(map(batch_from_format_1, values["batches"]))}


def upgrade_line(line: Metrics) -> Metrics:
    """Upgrade a line of metrics.jsonl."""
    if "kind" in line:
        return line
    is_evaluation = all(name in ("step", "global_step") or name.startswith("eval/") for name in line)
    return {"kind": "eval" if is_evaluation else "step", **line}


def _weights_digest(model: ModelConfig) -> str:
    """Format 1's digest of a model, which covers the last megabyte of each weight file."""

    def ends(folder: Path) -> Iterator[bytes]:
        patterns = ("*.safetensors", "pytorch_model*.bin", *["adapter_model.bin"] * bool(adapter_folder(str(folder))))
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**20))
                yield file.read()

    models = lineage(ModelConfig(name=model.name))
    parts: list[Any] = [end for one in models if Path(one.name).is_dir() for end in ends(Path(one.name))]
    parts += [[one.name, one.revision] for one in models if not Path(one.name).is_dir()]
    for settings in map(adapter_settings, filter(None, (adapter_folder(one.name, one.revision) for one in models))):
        parts.append([settings.get(name) for name in ADAPTER_SETTINGS if name != "target_modules"])
    return digest(parts)
