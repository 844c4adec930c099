"""An upper bound on a prompt's tokens, far cheaper than tokenizing it.

A token covers at least one byte, so a prompt has at most as many tokens as its text has bytes, plus those that the
chat template puts around it. Wherever that reasoning may fail the bound is infinite, and the prompt is tokenized.
"""

import json
import math
import re
from typing import Any

from tandem.data.content import Content
from tandem.data.encoder import Encoder
from tandem.errors import InputError

# By how much each normalizer can multiply the bytes of text outside ASCII. The forms' figures are Unicode's own.
_GROWTH = {"NFC": 3, "NFD": 3, "NFKC": 11, "NFKD": 11, "Lowercase": 2, "Strip": 1, "StripAccents": 1}
# Stands in for a message. It is long and awkward, to show up a template that escapes, cuts or repeats its input.
_PROBE = "\ue000{}" + " \"a' <B> & \\ é\n" * 64 + "\ue001"
_SLOT = "\ue002"
# The texts that a template looks for in a message, as in `'/think' in content` or `content.split('</think>')`.
_SOUGHT = re.compile(r"""(['"])([^'"]+)\1\s+(?:not\s+)?in\s|(?:swith|split|replace|find|count)\(\s*(['"])(.+?)\3""")


class TokenBound:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._growth = _growth(encoder.tokenizer)
        self._frames: dict[tuple[str, ...], float] = {}  # by the roles of the messages; no roles for text
        sought = {match[2] or match[4] for match in _SOUGHT.finditer(_template_source(encoder.template))}
        self._sought = [text.encode("latin-1", "backslashreplace").decode("unicode_escape") for text in sought]

    def __call__(self, content: Content) -> float:
        if isinstance(content, str):
            return self._frame(()) + self._message_size(content)
        size = 0.0
        for message in content:
            if len(message) != 2 or not isinstance(message.get("content"), str):  # tool calls, or content in parts
                return math.inf
            size += self._message_size(message["content"])
        return self._frame(tuple([message["role"] for message in content])) + size

    def _message_size(self, text: str) -> float:
        """Infinite where the template may treat the message unlike the probe."""
        for sought in self._sought:
            if sought in text:
                return math.inf
        return self._size(text) if text and not text.isspace() else math.inf

    def _size(self, text: str) -> float:
        if text.isascii():
            return len(text)
        narrow = len(text.encode("ascii", "ignore"))
        return narrow + self._growth * (len(text.encode()) - narrow)

    def _frame(self, roles: tuple[str, ...]) -> float:
        if roles not in self._frames:
            self._frames[roles] = self._measure_frame(roles) if self._growth < math.inf else math.inf
        return self._frames[roles]

    def _measure_frame(self, roles: tuple[str, ...]) -> float:
        """The most tokens in a prompt with these roles, less the bytes of its messages."""
        tokenizer = self._encoder.tokenizer
        probes = [_PROBE.format(number) for number in range(len(roles) or 1)]
        messages = [{"role": role, "content": probe} for role, probe in zip(roles, probes, strict=False)]
        try:
            text = self._encoder.render(messages or probes[0])
        except InputError:
            return math.inf  # the real row will raise it, with its place
        for probe in probes:
            text = text.replace(probe, _SLOT, 1)
        if text.count(_SLOT) != len(probes) or "\ue000" in text or "\ue001" in text:
            return math.inf

        # No token spans a special token, so the pieces that hold no message can be counted. The rest may gain a space.
        specials = sorted((t.content for t in tokenizer.added_tokens_decoder.values() if t.special), key=len)
        pieces = re.split(f"({'|'.join(map(re.escape, reversed(specials)))})", text) if specials else [text]
        fixed = "".join(piece for piece in pieces if _SLOT not in piece)
        bounded = sum(self._size(piece.replace(_SLOT, "")) + 1 for piece in pieces if _SLOT in piece)
        return len(tokenizer.encode(fixed, verbose=False)) + bounded


def _template_source(template: Any) -> str:
    return "\n".join(template.values()) if isinstance(template, dict) else template or ""


def _growth(tokenizer: Any) -> float:
    """The most tokens for a byte outside ASCII; infinite unless an ASCII byte is sure to give at most one."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.encode_special_tokens:
        return math.inf
    normalizers, splitters = _steps(backend.normalizer), _steps(backend.pre_tokenizer)
    steps = normalizers + splitters
    if backend.token_to_id("▁") is None and any("▁" in step.values() for step in steps):
        return math.inf  # SentencePiece's space would be spelled in three byte tokens
    # A space is put before each piece of text, and earlier splitters or one-character added tokens make many pieces.
    tiny_tokens = any(len(token.content) == 1 for token in tokenizer.added_tokens_decoder.values())
    if any(map(_adds_space, steps if tiny_tokens else splitters[1:])):
        return math.inf
    return math.prod(1 if "▁" in step.values() else _GROWTH.get(step["type"], math.inf) for step in normalizers)


def _adds_space(step: dict[str, Any]) -> bool:
    return step["type"] == "Prepend" or bool(step.get("add_prefix_space")) or step.get("prepend_scheme") == "always"


def _steps(stage: Any) -> list[dict[str, Any]]:
    """The settings of a normalizer or pre-tokenizer, or of each in a sequence of them."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return settings.get("normalizers", settings.get("pretokenizers", [settings]))
