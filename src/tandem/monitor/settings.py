"""A run's settings as the report and the trackers show them: by dotted key, and with credentials hidden."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tandem.monitor.reading import numbers

HIDDEN = "***"
SECRET_NAME = re.compile(r"(keys?|token|secret|passw(or)?d|authorization|credentials?)$", re.IGNORECASE)
# A name such as `openai_key` could be anything, so only those that are known to name a column or a token are shown.
PLAIN_NAME = re.compile(
    r"(^|[_-])((answer|solution|label|target|reference|gold|truth|prompt|question|text|input|output|column|field|"
    r"score|reward|sort)[_-]?keys?|(bos|eos|pad|stop|start|end)[_-]?token)$",
    re.IGNORECASE,
)
URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
BEARER = re.compile(r"(?<=\bBearer )[^\s'\"]+")
# What comes before a value in a shell line, a URL or JSON: `--name `, `name=` or `"name": `.
BEFORE_VALUE = re.compile(r"""(?<![\w-])(?:--([\w-]+)\s+(?!--)|([\w-]+)(?:=|["']\s*:\s*))""")
VALUE = re.compile(r""""[^"]*"|'[^']*'|\[[^\]]*\]|\S+""")


def read_settings(run_dir: Path) -> dict[str, Any]:
    """Read the saved config by dotted key, with secrets hidden."""
    return {key: shown(key, value) for key, value in read_config(run_dir / "config.toml").items()}


def read_config(file: Path) -> dict[str, Any]:
    """Read a saved config by dotted key, secrets and all. It is not checked, as another release may have written it."""
    try:
        return dict(_flatten(tomllib.loads(file.read_text(encoding="utf-8"))))
    except (OSError, ValueError):
        return {}


def shown(key: str, value: Any) -> bool | float | str:
    """A setting's value as a number or as text, with secrets hidden."""
    if any(map(_is_secret, key.split("."))):
        return HIDDEN
    if numbers({key: value}):
        return value
    if isinstance(value, str):
        return _hide_in_text(value)
    return json.dumps(_hide_in_words(value) if isinstance(value, list) else value, ensure_ascii=False, default=str)


def has_secret(command: Sequence[str]) -> bool:
    """Whether a command line seems to hold a secret, even within a list such as `--generator.args '["--api-key"]'`."""
    names = re.findall(r"[\w-]+", " ".join(command))
    return any(map(_is_secret, names)) or _hide_in_words(command) != list(command)


def _hide_in_words(words: Sequence[Any]) -> list[Any]:
    """Hide the secrets in a command line or another list. A flag such as `--api-key` may have several values."""
    hidden = []
    follows_secret_flag = False
    for word in words:
        if isinstance(word, str) and word.startswith("--"):
            follows_secret_flag = re.fullmatch(r"[\w.-]+", word) is not None and _is_secret(word)
        elif follows_secret_flag:
            word = HIDDEN
        if isinstance(word, list):  # perhaps a header, as a name and a value
            word = [word[0], HIDDEN] if len(word) == 2 and _is_secret(str(word[0])) else _hide_in_words(word)
        hidden.append(_hide_in_text(word) if isinstance(word, str) else word)
    return hidden


def _is_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(name)) and not PLAIN_NAME.search(name)


def _hide_in_text(text: str) -> str:
    for name in reversed(list(BEFORE_VALUE.finditer(text))):
        if _is_secret(name[1] or name[2]) and (value := VALUE.match(text, name.end())):
            text = text[: value.start()] + HIDDEN + text[value.end() :]
    return BEARER.sub(HIDDEN, URL_LOGIN.sub(HIDDEN, text))


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else name)
    else:
        yield key, value
