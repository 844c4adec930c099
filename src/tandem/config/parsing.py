"""Parses a TOML or YAML file into plain values. Errors never quote a line, which may hold a credential."""

import logging
import re
import tomllib
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from tandem.config.encoding import decode_text
from tandem.errors import InputError

logger = logging.getLogger(__name__)


def parse_file(path: Path) -> dict[str, Any]:
    """The sections of a config file, not checked yet."""
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InputError(f"{path}: a config is a .toml or .yaml file.")
    try:
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}. Check the path.") from None
    return _parse_toml(text, path) if path.suffix.lower() == ".toml" else _parse_yaml(text, path)


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except ValueError as error:
        fix = "Text needs quotes, 'single' if it has a backslash."
        raise InputError(f"{path} is not valid TOML: {error}. {fix}") from None


def _parse_yaml(text: str, path: Path) -> dict[str, Any]:
    yaml = YAML(typ="safe", pure=True)  # the pure parser is the one that reads YAML 1.2
    try:
        root = yaml.compose(text)
        values = root and yaml.constructor.construct_document(_retagged(root, text))
    except (YAMLError, ValueError, LookupError) as error:
        problem = "a key is set twice" if isinstance(error, DuplicateKeyError) else getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{path}{line} is not valid YAML: {problem}. Correct it; text may need quotes.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping of sections, such as `model`, `data` and `rewards`.")
    # `lora:` with nothing under it means what `[lora]` does in TOML, although it loads as `lora: null` does.
    empty = [key.value for key, node in root.value if node.value == ""]
    return values | {name: [] if name == "rewards" else {} for name in empty}


def _retagged(node: Any, text: str) -> Any:
    """Makes every key text, as in TOML, and `yes`, `no`, `on` and `off` true or false, as in YAML 1.1."""
    if isinstance(node, ScalarNode):
        if node.style is None and node.value.lower() in ("yes", "no", "on", "off"):
            node.tag = "tag:yaml.org,2002:bool"
        return node
    for item in node.value:
        if isinstance(node, MappingNode):
            key, item = item
            key.tag = key.tag if key.value == "<<" else "tag:yaml.org,2002:str"
            _warn_if_cut(key, item, text)
        _retagged(item, text)
    return node


def _warn_if_cut(key: Any, node: Any, text: str) -> None:
    """Warn of a `#` that may be meant as text: one after a phrase, or one that does not look like a comment."""
    if isinstance(node, ScalarNode) and node.style is None and (str(node.tag).endswith(":str") or not node.value):
        comment = re.match(r":?[ \t]+#(\S?)", text[(node if node.value else key).end_mark.index :])
        if comment and (comment[1] or " " in node.value):
            logger.warning("The value of `%s` ends at its `#`, which starts a comment. Put it in quotes.", key.value)
