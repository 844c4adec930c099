"""The keys that name a file, a folder or something on the hub."""

import json
import logging
import os
import re
import shlex
from pathlib import Path
from typing import Any

from tandem.config.adapters import ADAPTER_CONFIG, adapter_folder, lineage
from tandem.config.model import ModelConfig
from tandem.errors import InputError, did_you_mean

logger = logging.getLogger(__name__)

MCP_PREFIX = "mcp:"  # in `rollout.tools`, before the command that starts a server

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz|xlsx?)", re.IGNORECASE)


def is_hub_name(name: str) -> bool:
    """Whether the text could name a model or a data set on the hub. A file or folder of that name goes first."""
    return _HUB_NAME.fullmatch(name) is not None and not _DATA_FILE.fullmatch(name)


def anchor_paths(values: dict[str, Any], base: Path, only: tuple[str, ...] | None = None) -> None:
    """Make the paths of a config that is not checked yet absolute. A hub name stays, unless a folder has that name.

    `only` limits it to some dotted keys or sections.
    """
    rewards = values["rewards"] if isinstance(values.get("rewards"), list) else []
    places = [
        (name, values.get(name), key)
        for name, key in (
            ("model", "name"),
            ("data", "train"),
            ("data", "eval"),
            ("data", "chat_template"),
            ("rollout", "agent"),
            ("rollout", "environment"),
            ("rollout", "tools"),
            ("algorithm", "loss"),
            ("run", "dir"),
            ("generator", "python"),
        )
    ]
    places += [
        (f"rewards.{index}", reward, key) for index, reward in enumerate(rewards) for key in ("function", "model")
    ]
    for key in ("train", "eval"):
        sources = values["data"].get(key) if isinstance(values.get("data"), dict) else None
        if isinstance(sources, list):
            sources[:] = [{"source": one} if isinstance(one, str | os.PathLike) else one for one in sources]
            places += [(f"data.{key}.{index}", source, "source") for index, source in enumerate(sources)]
    for name, section, key in places:
        chosen = only is None or any(f"{name}.{key}.".startswith(f"{prefix}.") for prefix in only)
        if chosen and isinstance(section, dict) and key in section:
            try:
                if key == "tools" and isinstance(section[key], list):
                    section[key] = [_anchor(key, value, base) for value in section[key]]
                else:
                    section[key] = _anchor(key, section[key], base)
            except (OSError, ValueError, RuntimeError) as error:  # too long, a null character, a loop of links
                raise InputError(f"{name}.{key}: this cannot be a path ({error!s:.200}). Correct it.") from None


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


def _anchor(key: str, value: Any, base: Path) -> Any:
    if not isinstance(value, str | os.PathLike) or not (value := os.fspath(value)):
        return value  # for the schema to judge
    if len(value) > 4096 or "\0" in value:
        raise ValueError("it is too long or has a null character")
    if key == "tools" and value.startswith(MCP_PREFIX):
        words = shlex.split(value.removeprefix(MCP_PREFIX))
        return MCP_PREFIX + shlex.join(_absolute(word, base) if (base / word).is_file() else word for word in words)
    if key in ("function", "agent", "tools", "environment", "loss"):
        file, colon, name = value.rpartition(":")
        return f"{_absolute(file, base)}{colon}{name}" if file.endswith(".py") else value
    if key == "python":  # a bare name is found on PATH
        return _absolute(value, base) if "/" in value else value
    on_hub = key not in ("dir", "chat_template") and is_hub_name(value)
    return value if on_hub and not os.path.exists(base / value) else _absolute(value, base)  # noqa: PTH110


def _absolute(path: str, base: Path) -> str:
    whole = base / os.path.expanduser(path)  # noqa: PTH111
    # A link to a file stays one: its name tells a data file's format, and its place an interpreter's environment.
    return str(whole.parent.resolve() / whole.name if whole.is_file() else whole.resolve())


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
