"""Hides the settings that may hold a credential, before they reach the report, a tracker or a message."""

import re
from typing import Any

HIDDEN = "***"
# Tandem hands these on without reading them, so it cannot know which part of one is a secret.
FREE_FORM = (
    "data.chat_template_args",
    "generator.args",
    "model.processor_args",
    "optimizer.schedule_args",
    "rewards.args",
    "slurm.options",
    "slurm.setup",
)
URL = re.compile(r"(?P<scheme>://)(?:\S*@)?(?P<place>[^\s?#]*)\S*")


def redact(key: str, value: Any) -> Any:
    """Return a setting's value as others may see it. `key` is dotted, and may name a section or a part of a setting.

    A free-form setting keeps only the names in its tables. An MCP server loses its command, and a URL its login and
    its query.
    """
    if isinstance(value, dict):
        return {name: redact(f"{key}.{name}", item) for name, item in value.items()}
    plain_key = re.sub(r"\.\d+\b", "", key)
    if any(f"{plain_key}.".startswith(f"{name}.") for name in FREE_FORM):
        return value if value in (None, []) else HIDDEN
    if isinstance(value, list | tuple):
        return [redact(key, item) for item in value]
    if isinstance(value, str):
        return f"mcp:{HIDDEN}" if value.startswith("mcp:") else redact_urls(value)
    return value


def redact_urls(text: str) -> str:
    """Drop the login and the query of each URL in a text."""
    return URL.sub(r"\g<scheme>\g<place>", text)
