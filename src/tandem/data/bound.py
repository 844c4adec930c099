"""An upper bound on a prompt's tokens, far cheaper than tokenizing it.

A token covers at least one byte, so a prompt has at most as many tokens as its text has bytes, plus those that the
chat template puts around it. Wherever that reasoning may fail the bound is infinite, and the prompt is tokenized.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tandem.data.chat import shape_of
from tandem.data.content import Content, RowPrompt
from tandem.data.encoder import Encoder
from tandem.data.messages import texts_of, with_texts
from tandem.errors import InputError
from tandem.types import Message

# By how much each normalizer can multiply the bytes of text outside ASCII. The forms' figures are Unicode's own.
_GROWTH = {"NFC": 3, "NFD": 3, "NFKC": 11, "NFKD": 11, "Lowercase": 2, "Strip": 1, "StripAccents": 1}
_OPEN, _CLOSE, _SLOT = "\ue000", "\ue001", "\ue002"


class TokenBound:
    """Bounds the tokens of many prompts with one rendering of the chat template.

    The prompts' texts are joined into one chat. So whatever the template adds for a word in any of them is seen,
    and so is a template that escapes, cuts or repeats its input.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._growth = _growth(encoder.tokenizer)
        self._frame_tokens = lru_cache(maxsize=64)(self._count_frame)

    def __call__(self, prompts: Sequence[RowPrompt]) -> list[float]:
        """A bound for each prompt."""
        bounds = [math.inf] * len(prompts)
        alike: dict[Any, dict[int, list[str]]] = defaultdict(dict)
        for index, prompt in enumerate(prompts if self._growth < math.inf else ()):
            content = prompt.content
            # A template may put a default in the place of an empty message, and may print a message's other keys.
            if isinstance(content, str):
                shape = None
            elif all(map(_is_role_and_content, content)) and all(map(str.strip, prompt.texts)):
                shape = shape_of(content)
            else:
                continue
            alike[shape, repr(prompt.options) if prompt.options else ""][index] = prompt.texts
        for members in alike.values():
            frame = self._frame(prompts[next(iter(members))], list(members.values()))
            for index, texts in members.items():
                bounds[index] = frame + self._size("".join(texts))
        return bounds

    def _size(self, text: str) -> float:
        if text.isascii():
            return len(text)
        narrow = len(text.encode("ascii", "ignore"))
        return narrow + self._growth * (len(text.encode()) - narrow)

    def _frame(self, first: RowPrompt, texts: list[list[str]]) -> float:
        """The most tokens that the template adds to prompts of one shape, which have these texts."""
        joined = [_OPEN + "\n".join(column) + _CLOSE for column in zip(*texts, strict=True)]
        remaining = iter(joined)
        content: Content = joined[0]
        if not isinstance(first.content, str):
            content = [with_texts(message, [next(remaining) for _ in texts_of(message)]) for message in first.content]
        try:
            rendered = self._encoder.render(content, first.options)
        except InputError:
            return math.inf  # the real row will raise it, with its place
        for text in joined:
            rendered = rendered.replace(text, _SLOT, 1)
        if rendered.count(_SLOT) != len(joined) or _OPEN in rendered or _CLOSE in rendered:
            return math.inf
        return self._frame_tokens(rendered)

    def _count_frame(self, frame: str) -> float:
        """No token spans a special token, so the pieces with no message can be counted. The rest may gain a space."""
        tokenizer = self._encoder.tokenizer
        specials = sorted((t.content for t in tokenizer.added_tokens_decoder.values() if t.special), key=len)
        pieces = re.split(f"({'|'.join(map(re.escape, reversed(specials)))})", frame) if specials else [frame]
        fixed = "".join(piece for piece in pieces if _SLOT not in piece)
        bounded = sum(self._size(piece.replace(_SLOT, "")) + 1 for piece in pieces if _SLOT in piece)
        return len(tokenizer.encode(fixed, verbose=False)) + bounded


def _is_role_and_content(message: Message) -> bool:
    return len(message) == 2 and "content" in message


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
