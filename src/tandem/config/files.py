"""Reads a config from a file or from Python, applies overrides, and writes it back."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from tandem.config.keys import explain, leaves, set_key
from tandem.config.locations import follow_run_folder, with_absolute_paths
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
    overrides = overrides or {}
    file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        if file:
            given = parse_file(file)
            if "run.dir" not in overrides:
                follow_run_folder(given, file)
        else:
            given = source.model_dump() if isinstance(source, Config) else dict(source)  # type: ignore[arg-type]
        values = with_absolute_paths(given, file.absolute().parent if file else Path.cwd())
        _override(values, overrides)
        config = Config.model_validate(values)
        config.run.dir = config.run.dir or str(Path.cwd() / "runs" / (file.stem if file else "run"))
        _check_can_be_saved(config)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    except RecursionError:
        raise InputError(f"{file or 'config'}: lists or sections are nested too deeply. Flatten them.") from None
    _warn_of_lost_backslashes(overrides if isinstance(source, Config) else values)
    return config


def dump_config(config: Config) -> str:
    """The config as TOML that reads back the same."""
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _override(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    if isinstance(values.get("run"), dict) and any(overrides.get(f"run.{key}") for key in LENGTHS):
        values["run"] = {key: value for key, value in values["run"].items() if key not in LENGTHS}
    for key, value in overrides.items():
        set_key(values, key, with_absolute_paths(value, Path.cwd(), key))


def _check_can_be_saved(config: Config) -> None:
    for key, value in leaves(config.model_dump(exclude_none=True)):
        try:
            tomli_w.dumps({key: value}).encode()
        except (TypeError, ValueError):
            raise InputError(f"{key}: TOML cannot hold this {type(value).__name__}. Change or remove it.") from None


def _warn_of_lost_backslashes(values: Mapping[str, Any]) -> None:
    """In the double quotes of TOML, YAML and Python alike, "\\boxed" starts with a backspace."""
    for key, value in leaves(values):
        if isinstance(value, str) and re.search(r"[\a\b\f\v]", value):
            logger.warning(f"{key} has a control character where a backslash may be meant. Use 'single quotes'.")
