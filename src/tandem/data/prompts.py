"""Rows as prompts, with the over-long ones dealt with."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, overload

import numpy as np

from tandem.config.schema import Config, DataConfig
from tandem.data.bound import TokenBound
from tandem.data.content import Content
from tandem.data.encoder import Encoder
from tandem.data.rows import Rows
from tandem.errors import InputError
from tandem.types import Prompt

logger = logging.getLogger(__name__)


def prompt_limit(config: Config, context: int | None, purpose: Literal["train", "eval"] = "train") -> int | None:
    """The longest prompt that the config allows, and that leaves room for a completion in the model's context."""
    section, new_tokens = "rollout", config.rollout.max_new_tokens
    if purpose == "eval" and config.eval.max_new_tokens:
        section, new_tokens = "eval", config.eval.max_new_tokens
    if context is not None and new_tokens >= context:
        raise InputError(
            f"{section}.max_new_tokens: {new_tokens} leaves no room for a prompt in the model's context of "
            f"{context} tokens. Lower it."
        )
    return min(filter(None, (config.data.max_prompt_tokens, context and context - new_tokens)), default=None)


class Prompts(Sequence[Prompt]):
    """Each prompt is tokenized when it is asked for, and none is longer than `max_tokens`."""

    def __init__(self, rows: Rows, tokenizer: Any, config: DataConfig, max_tokens: int | None) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise InputError("The model's context leaves no room for a prompt. Lower rollout.max_new_tokens.")
        self._rows = rows
        self._encoder = Encoder(tokenizer, config)
        self._limit = math.inf if max_tokens is None else max_tokens
        self._kept = np.arange(len(rows))
        overlong = np.fromiter(self._find_overlong(), dtype=np.int64)
        self.overlong = len(overlong)
        if self.overlong:
            self._deal_with(overlong, config.overlong)

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = int(self._kept[index])
        row = self._rows[index]
        content = self._rows.content(row)
        ids = self._encode(index, content)
        if len(ids) > self._limit:
            ids = ids[-int(self._limit) :]  # the end holds the question and the assistant's header
        return Prompt(ids, content, row, self._rows.where(index))

    def _encode(self, index: int, content: Content) -> list[int]:
        try:
            return self._encoder.encode(content)
        except InputError as error:
            raise InputError(f"{self._rows.where(index)}: {error}") from error

    def _find_overlong(self) -> Iterator[int]:
        """Rows without a bound are tokenized even with no limit, as they may be ones that the template refuses."""
        bound = TokenBound(self._encoder)
        unsure = ((i, content) for i, content in enumerate(self._rows.contents()) if bound(content) >= self._limit)
        while batch := list(islice(unsure, 256)):
            try:
                encoded = self._encoder.encode_all([content for _, content in batch])
            except InputError:
                encoded = [self._encode(index, content) for index, content in batch]  # again, to name the row
            yield from (index for (index, _), ids in zip(batch, encoded, strict=True) if len(ids) > self._limit)

    def _deal_with(self, overlong: np.ndarray, policy: str) -> None:
        finding = (
            f"{self._rows.name}: {len(overlong):,} of {len(self._rows):,} prompts are longer than {self._limit:,} "
            f"tokens (the first: {self._rows.where(int(overlong[0]))})"
        )
        fix = "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is the limit"
        if policy == "error" or (policy == "drop" and len(overlong) == len(self._rows)):
            raise InputError(f'{finding}. {fix}, or set data.overlong = "truncate".')
        if policy == "drop":
            self._kept = np.delete(self._kept, overlong)
        logger.warning("%s and are %s.", finding, "dropped" if policy == "drop" else "truncated to their end")
