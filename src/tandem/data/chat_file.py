"""`data.chat_template`: a file whose template takes the place of the tokenizer's own."""

import json
from pathlib import Path
from typing import Any

from tandem.config.data import DataConfig
from tandem.config.encoding import decode_text
from tandem.errors import InputError


def read_chat_template(config: DataConfig) -> str | None:
    """The template in a Jinja file, or in a JSON file such as tokenizer_config.json. None if no file is named."""
    if config.chat_template is None:
        return None
    path = Path(config.chat_template)
    try:
        text = decode_text(path.read_bytes(), str(path))
        template = dict(json.loads(text)).get("chat_template") if path.suffix.lower() == ".json" else text
    except (OSError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"data.chat_template: cannot read {path}: {cause}. Name a Jinja file.") from None
    if not isinstance(template, str) or "messages" not in template:
        raise InputError(f"data.chat_template: {path} holds no template that uses `messages`. Name a Jinja file.")
    return template


def with_chat_template(tokenizer: Any, config: DataConfig) -> Any:
    """Give the tokenizer the config's template, if it names one. Saved models then have it too."""
    if template := read_chat_template(config):
        tokenizer.chat_template = template
    return tokenizer
