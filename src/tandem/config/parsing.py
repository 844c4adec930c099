"""Parses a TOML or YAML file into plain values, which mean the same in both."""

import logging
import re
import tomllib
from pathlib import Path
from typing import Any, ClassVar

import yaml

from tandem.config.encoding import decode_text
from tandem.config.limits import MAX_BYTES, TOO_DEEP
from tandem.config.schema import Config
from tandem.errors import InputError

logger = logging.getLogger(__name__)

_TAG = "tag:yaml.org,2002:"
_PROMPT_KEYS = ("system_prompt", "prompt_template")
_FREE_SECTIONS = ("args", "chat_template_args", "schedule_args")  # no schema says what type their values should have


def parse_file(path: Path) -> dict[str, Any]:
    """The sections of a config file, not checked yet."""
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InputError(f"{path}: a config is a .toml or .yaml file.")
    language = "TOML" if path.suffix.lower() == ".toml" else "YAML"
    text = _read_text(path)
    try:
        values = tomllib.loads(text) if language == "TOML" else yaml.load(text, _YamlLoader)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, 'single' if it has a backslash."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ValueError:
        raise InputError(f"{path}: a number has too many digits. Shorten it, or put it in quotes.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping of sections, such as `model`, `data` and `rewards`.")
    return values


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path}: a config has at most {MAX_BYTES:,} bytes. Is this the right file?")
        return decode_text(raw, str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}. Check the path.") from None
    except UnicodeError as error:
        raise InputError(f"{error}. Save the file as UTF-8.") from None


class _YamlLoader(yaml.SafeLoader):
    """Reads YAML as TOML is read. PyYAML takes `1e-6` for text, `010` for 8 and `4:00:00` for 14400."""

    _NUMBERS: ClassVar = {
        "int": re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F_]+|0o[0-7_]+|0b[01_]+)"),
        "float": re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?"),
    }

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:  # written without quotes
            for name, pattern in self._NUMBERS.items():
                if len(value) < 1000 and value.isascii() and pattern.fullmatch(value):
                    return _TAG + name
            if value == "=" or re.fullmatch(r"[-+]?\d[\d_]*(:[\d.]+)+", value):
                return _TAG + "str"
        return super().resolve(kind, value, implicit)

    def construct_document(self, node: Any) -> Any:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if value.tag == _TAG + "null" and not value.value and str(key.value) in Config.model_fields:
                value.tag = _TAG + ("empty-list" if key.value == "rewards" else "empty-section")  # as `[lora]` is
        return super().construct_document(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):
            problem = f"{node.value!r:.40} is not a valid {node.tag.removeprefix(_TAG)}; put it in quotes if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be text", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"  # also `on` and `1`
            _warn_if_meant_as_text(key.value, value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: Any) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


_YamlLoader.add_constructor(_TAG + "int", _YamlLoader.construct_integer)
_YamlLoader.add_constructor(_TAG + "empty-section", lambda loader, node: {})
_YamlLoader.add_constructor(_TAG + "empty-list", lambda loader, node: [])


def _warn_if_meant_as_text(key: str, node: Any) -> None:
    """YAML reads some text without quotes as something else, where TOML would refuse it."""
    if key in _PROMPT_KEYS and isinstance(node, yaml.ScalarNode) and node.style is None:
        if str(node.end_mark.buffer).startswith(" #", node.end_mark.pointer):
            logger.warning("data.%s ends at its `#`, which starts a comment. Put the text in quotes.", key)
    elif key in _FREE_SECTIONS and isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                unquoted = isinstance(item, yaml.ScalarNode) and item.style is None
                if unquoted and re.fullmatch(r"yes|no|on|off|0\d+", item.value, re.IGNORECASE):
                    kind = "a number" if item.value.isdecimal() else "true or false"
                    logger.warning(
                        "%s.%s: %s is read as %s. If it is text, quote it.", key, name.value, item.value, kind
                    )
