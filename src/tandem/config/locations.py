"""The keys that name a file, a folder or something on the hub."""

import copy
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tandem.config.adapters import ADAPTER_CONFIG, adapter_folder, lineage
from tandem.config.keys import all_keys, parts_of, without_indices
from tandem.config.model import ModelConfig
from tandem.config.section import PathKind
from tandem.errors import InputError, did_you_mean

logger = logging.getLogger(__name__)

MCP_PREFIX = "mcp:"  # in `rollout.tools`, before the command that starts a server

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz|xlsx?)", re.IGNORECASE)
_PATH_KEYS = {
    key: part
    for key, field in all_keys()
    for part in parts_of(field.rebuild_annotation())
    if isinstance(part, PathKind)
}


def is_hub_name(name: str) -> bool:
    """Whether the text could name a model or a data set on the hub. A file or folder of that name goes first."""
    return _HUB_NAME.fullmatch(name) is not None and not _DATA_FILE.fullmatch(name)


def is_function_name(name: str) -> bool:
    """Whether the text has the form `file.py:name` or `package.module:name`."""
    return re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*(\.\w+)*", name) is not None


def with_absolute_paths(value: Any, base: Path, key: str = "") -> Any:
    """A copy of a config that is not checked yet, or of one dotted key's value, with paths that start at `base`."""
    if isinstance(value, Mapping):
        return {name: with_absolute_paths(item, base, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    kind = _PATH_KEYS.get(without_indices(key.split(".")))
    if isinstance(value, list):
        if key in ("data.train", "data.eval"):  # as sections, so that an override can give one of them a weight
            value = [{"source": item} if isinstance(item, str | os.PathLike) else item for item in value]
        return [with_absolute_paths(item, base, f"{key}.{index}") for index, item in enumerate(value)]
    if kind is None or not isinstance(value, str | os.PathLike) or not value:
        return copy.deepcopy(value)
    try:
        return _with_absolute_path(os.fspath(value), kind, base)
    except (OSError, ValueError, RuntimeError) as error:  # too long, a null character, a loop of links
        raise InputError(f"{key}: this cannot be a path ({getattr(error, 'strerror', error)}). Correct it.") from None


def _with_absolute_path(value: str, kind: PathKind, base: Path) -> str:
    if kind is PathKind.CODE and value.startswith(MCP_PREFIX):
        words = shlex.split(value.removeprefix(MCP_PREFIX))
        words = [_absolute(word, base) if os.path.isfile(base / word) else word for word in words]  # noqa: PTH113
        return MCP_PREFIX + shlex.join(words)
    if kind is PathKind.CODE or (kind is PathKind.OR_NAME and is_function_name(value)):
        file, colon, name = value.rpartition(":")
        return f"{_absolute(file, base)}{colon}{name}" if file.endswith(".py") else value
    if kind is PathKind.PROGRAM and "/" not in value:
        return value
    if kind is PathKind.OR_NAME and is_hub_name(value) and not (base / value).exists():
        return value
    return _absolute(value, base)


def _absolute(path: str, base: Path) -> str:
    whole = base / Path(path).expanduser()
    # A link to a file stays one: its name tells a data file's format, and its place an interpreter's environment.
    return str(whole.parent.resolve() / whole.name if whole.is_file() else whole.resolve())


def follow_run_folder(values: dict[str, Any], file: Path) -> None:
    """Point the config that a run saved at the folder that it is in, which may have been copied or moved since."""
    file = file.resolve()
    folder = file.parent
    run = values.get("run")
    is_in_a_run = (folder / "run.json").exists() or any(folder.glob("checkpoints/step-*/manifest.json"))
    if not (is_in_a_run and re.fullmatch(r"config(-\d+)?\.toml", file.name) and isinstance(run, dict)):
        return
    try:
        recorded = json.loads((folder / "run.json").read_bytes())["config"]["run"]["dir"]
    except (OSError, ValueError, KeyError, TypeError):  # training in this folder will name the damage
        recorded = run.get("dir")
    is_edited = file.name == "config.toml" and run.get("dir") != recorded
    if not is_edited and run.get("dir") != str(folder):
        logger.warning(f"run.dir: this config is that of the run in {folder}, which was in {run.get('dir')} before.")
        run["dir"] = str(folder)


def check_model(key: str, name: str, revision: str) -> None:
    """Raise unless the model is a folder, in the hub's cache or on the hub; for an adapter, its base model too.

    It downloads nothing but an adapter's config.
    """
    _check_present(key, name, revision)
    checked = 1
    while len(models := lineage(ModelConfig(name=name, revision=revision))) > checked:  # a download may lengthen it
        adapter, base = models[checked - 1 : checked + 1]
        try:
            _check_present(key, base.name, base.revision)
        except InputError as error:
            place = f"base_model_name_or_path in {adapter.name}/{ADAPTER_CONFIG}"
            raise InputError(f"{error} It is the base model of an adapter: see {place}.") from None
        checked += 1


def _check_present(key: str, name: str, revision: str) -> None:
    if is_hub_name(name) and not Path(name).exists():
        _check_on_hub(key, name, revision)
    elif not Path(name).is_dir():
        parent = Path(name).parent
        neighbours = [path.name for path in parent.iterdir() if path.is_dir()] if parent.is_dir() else []
        hint = did_you_mean(Path(name).name, neighbours) or " Name a model's folder, or a hub model as owner/name."
        raise InputError(f"{key}: there is no folder {name}.{hint}")
    elif not (Path(name) / "config.json").is_file() and not adapter_folder(name):
        inner = next(Path(name).glob("*/config.json"), None)
        hint = f"Did you mean {inner.parent}?" if inner else "Name a folder that `save_pretrained` wrote."
        raise InputError(f"{key}: {name} has no config.json. {hint}")


def _check_on_hub(key: str, name: str, revision: str) -> None:
    import huggingface_hub as hub

    try:
        is_cached = isinstance(hub.try_to_load_from_cache(name, "config.json", revision=revision), str)
        if not is_cached and not adapter_folder(name, revision):
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision), timeout=10)
            except hub.errors.EntryNotFoundError:
                hub.hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
    except Exception as error:  # each release of the hub's client has its own HTTP library and errors
        status = getattr(getattr(error, "response", None), "status_code", None)
        cached = (
            path.name.removeprefix("models--").replace("--", "/")
            for path in Path(hub.constants.HF_HUB_CACHE).glob("models--*")
        )
        at = "" if revision == "main" else f" at revision {revision!r}"
        if status in (401, 403, 404):
            cause = f"the hub has no such model{at} for you"
            fix = "Check the name; a gated model needs `hf auth login`."
        else:
            cause = f"it is not cached{at} and the hub cannot be reached"
            fix = "Check the name and the connection."
        raise InputError(
            f"{key}: {name!r} is not a folder, and {cause}. {fix}{did_you_mean(name, set(cached) - {name})}"
        ) from None
