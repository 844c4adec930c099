"""Reads a config from a file or from Python, applies overrides, and writes it back."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from tandem.config.escapes import LOST_BACKSLASH, QUOTING
from tandem.config.keys import explain, set_key
from tandem.config.limits import leaves
from tandem.config.locations import anchor_paths, follow_run_folder
from tandem.config.parsing import parse_file
from tandem.config.schema import LENGTHS, Config
from tandem.errors import InputError

logger = logging.getLogger(__name__)


def load_config(
    source: Config | Mapping[str, Any] | str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Config:
    """A checked config from a TOML or YAML file or a dict, with overrides such as `{"optimizer.lr": 1e-5}`.

    Paths in a file are relative to that file, and all others to the working directory.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        given = parse_file(path)
        name = path.stem
        folder = path.absolute().parent
    else:
        given = source.model_dump() if isinstance(source, Config) else dict(source)
        name = "run"
        folder = Path.cwd()
    for part in (given, overrides or {}):
        _check_values(part, warn=not isinstance(source, Config) or part is not given)
    values = _copy(given)
    if isinstance(source, str | os.PathLike) and "run.dir" not in (overrides or {}):
        follow_run_folder(values, path)
    anchor_paths(values, folder)
    _override(values, overrides or {})
    _check_values(values, warn=False)  # a dotted key adds levels of its own
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    config.run.dir = config.run.dir or str(Path.cwd() / "runs" / name)
    try:
        dump_config(config)
    except (TypeError, ValueError) as error:
        raise InputError(
            "rewards.args, data.chat_template_args and optimizer.schedule_args must hold what TOML can, "
            f"and no null: {error}"
        ) from None
    return config


def dump_config(config: Config) -> str:
    """The config as TOML that reads back the same."""
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _check_values(values: Mapping[str, Any], warn: bool) -> None:
    """Refuses values past the limits, and warns of text that double quotes have damaged."""
    for key, value in leaves(values):
        if warn and isinstance(value, str) and (lost := LOST_BACKSLASH.search(value)):
            word = value[lost.start() :][:12]
            logger.warning("%s has a control character, in %r, where a backslash may be meant. %s", key, word, QUOTING)


def _copy(value: Any) -> Any:
    """A copy in which no two keys share a section, as they do through a YAML alias: an override changes just one."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else copy.deepcopy(value)


def _override(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    if isinstance(values.get("run"), dict) and any(overrides.get(f"run.{key}") for key in LENGTHS):
        values["run"] = {key: value for key, value in values["run"].items() if key not in LENGTHS}
    for key, value in overrides.items():
        set_key(values, key, copy.deepcopy(value))
    anchor_paths(values, Path.cwd(), only=tuple(overrides))
