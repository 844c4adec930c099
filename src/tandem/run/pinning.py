"""Pins the hub's models and data sets to commits, so that a run keeps them whatever is pushed later."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tandem.config.adapters import lineage
from tandem.config.locations import check_model, is_hub_name
from tandem.config.model import ModelConfig
from tandem.config.schema import Config

Commits = dict[str, str]  # by what the config asked for, as in "model owner/name@main"


def pin(config: Config, commits: Commits, *, resumes: bool = False) -> Config:
    """Return the config with a commit for each hub revision. One that `commits` lacks is looked up and added to it."""

    def put(section: dict[str, Any], key: str, kind: str, name: str | None, revision: str | None) -> None:
        if name and is_hub_name(name) and not Path(name).exists():
            asked = f"{kind} {name}@{revision or 'main'}"
            if commit := commits.get(asked) or commit_of(kind, name, revision, cache_first=resumes):
                section[key] = commits[asked] = commit

    values = config.model_dump()
    model = values["model"]
    put(model, "revision", "model", model["name"], model["revision"])
    check_model("model.name", model["name"], model["revision"])  # which fetches the config of an adapter
    for base in lineage(ModelConfig(**model))[1:][-1:]:
        put(model, "base_revision", "model", base.name, base.revision)
    if teacher := values["teacher"]:
        put(teacher, "revision", "model", teacher["name"], teacher["revision"])
    for reward in values["rewards"]:
        put(reward, "revision", "model", reward["model"], reward["revision"])
    data = values["data"]
    for split in ("train", "eval"):
        key = f"{split}_revision"
        if isinstance(data[split], list):
            for entry in data[split]:
                put(entry, "revision", "dataset", entry["source"], entry["revision"] or data[key])
        else:
            put(data, key, "dataset", data[split], data[key])
    return Config.model_validate(values)


def commit_of(kind: str, name: str, revision: str | None, *, cache_first: bool) -> str | None:
    """Find the commit of a "model" or "dataset". None if neither the hub nor its cache has it; loading will say why."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    for from_cache in (True,) if hub.is_offline_mode() else (cache_first, not cache_first):
        with suppress(errors.HfHubHTTPError, errors.RevisionResolutionError, errors.HFValidationError):
            return hub.resolve_revision(name, repo_type=kind, revision=revision, local_files_only=from_cache).resolved
    return None
