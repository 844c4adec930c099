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
from tandem.run.pinning import commit_of
from tandem.run.stored_batches import Stored, store_batch
from tandem.system.digest import digest
from tandem.turns import turns_of
from tandem.types import Batch, Episode, Group, Metrics, Prompt, Tokens, Turn

FORMAT = 2  # of run.json and checkpoints
CODE_KEYS = ("rewards.", "rollout.", "algorithm.")
# Of [model], [rollout] and [[rewards]]: a run of format 1 may be given any value of these.
NEW_KEYS = ("base_revision", "environment_api", "on_failure", "revision", "on_timeout")
DIFFERENCES = (
    'A reward that times out now gives the worst score, unless its on_timeout is "skip", which is close to what it did '
    "then. A sample whose judge fails is now skipped.",
    'An episode that fails now gets the worst score, unless rollout.on_failure is "skip", as it was then.',
)


def check_format(values: dict[str, Any], file: Path) -> None:
    """Raise InputError if a later release wrote these values, in a format that this one cannot read."""
    if values["format"] > FORMAT:
        raise InputError(f"{file} has format {values['format']}, and this Tandem reads up to {FORMAT}. Upgrade it.")


def upgrade_record(values: dict[str, Any], now: Identity | None) -> dict[str, Any]:
    """Upgrade run.json. What format 1 did not record is taken from `now`, and `notices` tell the user what differs."""
    if values["format"] < FORMAT:
        values = _with_new_fields(values)
    elif not values["notices"]:  # only a new fork of such a run has any, and it lacks the same digests as that run
        return values
    if now is None:
        return values
    values["notices"] = list(dict.fromkeys([*values.get("notices", ()), *_take_new_settings(values["config"], now)]))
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
    return values | {"batches": list(map(_upgrade_batch, values["batches"]))}


def upgrade_line(line: Metrics) -> Metrics:
    """Upgrade a line of metrics.jsonl."""
    if "kind" in line:
        return line
    is_evaluation = all(name in ("step", "global_step") or name.startswith("eval/") for name in line)
    return {"kind": "eval" if is_evaluation else "step", **line}


def upgrade_rollout(line: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a line of a file in rollouts/. Format 1 skipped each episode that failed, and may lack columns."""
    return {"skipped": line.get("failure"), "columns": {}, **line}


def position_after(line: Metrics, run_dir: Path) -> int:
    """Count the prompts that were taken up to a step. Format 1 logs only epochs, and a checkpoint gives their size."""
    if "position" in line:
        return line["position"]
    for file in run_dir.glob("checkpoints/step-*/state.json"):
        state = json.loads(file.read_bytes())
        return round(line["epoch"] * state["position"] / state["epoch"])
    raise InputError(f"An earlier release took step {line['step']}, so a fork there needs some checkpoint.")


def _with_new_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Add to a run.json of format 1 what follows from its own values."""
    started = values.get("started") or datetime.datetime.now().astimezone()
    config = values["config"]
    run, algorithm = config["run"], config["algorithm"]
    steps = run.get("steps") or values["finished_step"] or 1  # only a rate that decays depends on it
    updates = run.get("updates") or steps * algorithm["iterations"] * algorithm["updates_per_batch"]
    phases = [{"after_step": 0, "max_steps": updates, "config": config}]
    of_models = {file: crc for file, crc in values.get("crc32", {}).items() if "/" in file}  # and not of the report
    return values | {"started": started, "phases": phases, "crc32": of_models}


def _take_new_settings(stored: dict[str, Any], now: Identity) -> Iterator[str]:
    """Give a config of format 1 the present values of the keys that it could not have. Yields what that changes."""
    config = now.config
    model = stored["model"]
    is_pinned = model["revision"] != config.model.revision and "model.name" not in now.digests
    if is_pinned and config.model.revision == commit_of("model", model["name"], model["revision"], cache_first=True):
        model["revision"] = config.model.revision
        yield f"It did not record its model's commit, and is now pinned to {config.model.revision}."
    present = config.model_dump()
    sections = [(stored[name], present[name]) for name in ("model", "rollout")]
    for old, new in [*sections, *zip(stored["rewards"], present["rewards"], strict=False)]:
        old |= {key: value for key, value in new.items() if key in NEW_KEYS and key not in old}
    yield from DIFFERENCES[:1]
    if any(key.startswith("rollout.") for key in now.digests):
        yield from DIFFERENCES[1:]


def _upgrade_batch(stored: Stored) -> Stored:
    """Convert a batch of format 1, which held an episode as one sequence of tokens and the forks from it."""

    def prompt_of(fields: Stored) -> Prompt:
        return Prompt(**{"where" if name == "source" else name: value for name, value in fields.items()})

    def episode(sample: Stored, group_prompt: Stored) -> Episode:
        trajectory = sample.get("trajectory") or {}
        prompt = prompt_of(trajectory.get("prompt") or group_prompt)
        forks = trajectory.get("forks", [])
        turns: list[Turn] = []
        for each in [sample, *reversed(forks)] if sample["ids"] else []:
            start = Tokens(each["trajectory"]["prompt"]["ids"] if trajectory else prompt.ids)
            turns += turns_of(start, each["ids"], each["logprobs"], each["finish_reason"], each["weight_version"])
        if turns:
            turns[0].entropy = sample["entropy"]
        kept = ("finish_reason", "text", "messages", "starts_in_thinking", "rewards", "reward", "extras")
        return Episode(
            prompt,
            turns,
            spans=[each["trajectory"]["spans"] for each in [sample, *forks]] if trajectory else None,
            failure=trajectory.get("failure"),
            skipped=trajectory.get("failure"),
            **{name: sample[name] for name in kept if name in sample},
        )

    groups = [
        Group(prompt_of(group["prompt"]), [episode(sample, group["prompt"]) for sample in group["samples"]])
        for group in stored["groups"]
    ]
    return store_batch(Batch(groups, stored["metrics"], stored["position"], stored["epoch"]))


def _weights_digest(model: ModelConfig) -> str:
    """Compute format 1's digest of a model, which covers the last megabyte of each weight file."""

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
