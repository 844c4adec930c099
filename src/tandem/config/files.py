"""Reads a config from a file or from Python, applies overrides, and writes it back."""

import copy
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
import yaml
from pydantic import ValidationError

from tandem.config.keys import explain, set_key
from tandem.config.locations import anchor_paths
from tandem.config.schema import LENGTHS, Config
from tandem.errors import InputError


def load_config(
    source: Config | Mapping[str, Any] | str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Config:
    """A checked config from a TOML or YAML file or a dict, with overrides such as `{"optimizer.lr": 1e-5}`.

    Paths in a file are relative to that file, and all others to the working directory.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        values, name = _read(path), path.stem
        anchor_paths(values, path.absolute().parent)
    else:
        values, name = source.model_dump() if isinstance(source, Config) else copy.deepcopy(dict(source)), "run"
        anchor_paths(values, Path.cwd())
    _override(values, overrides or {})
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    config.run.dir = config.run.dir or str(Path.cwd() / "runs" / name)
    try:
        dump_config(config)
    except TypeError as error:
        raise InputError(
            f"rewards.args and data.chat_template_args must hold what TOML can, and no null: {error}"
        ) from None
    return config


def dump_config(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _override(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    if isinstance(values.get("run"), dict) and any(overrides.get(f"run.{key}") for key in LENGTHS):
        values["run"] = {key: value for key, value in values["run"].items() if key not in LENGTHS}
    for key, value in overrides.items():
        set_key(values, key, copy.deepcopy(value))
    anchor_paths(values, Path.cwd(), only=tuple(overrides))


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InputError(f"{path}: a config is a .toml or .yaml file.")
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, _YamlLoader)
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, 'single' if it has a backslash."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping of sections, such as `model`, `data` and `rewards`.")
    return values


class _YamlLoader(yaml.SafeLoader):
    """PyYAML takes `1e-6` for text and `010` for 8, and lets a repeated key win without a word."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: Any) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_YamlLoader.add_constructor("tag:yaml.org,2002:int", _YamlLoader.construct_decimal)
