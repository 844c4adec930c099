"""Rows as prompts, with the over-long ones dealt with."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, overload

import numpy as np

from tandem.config.data import DataConfig
from tandem.config.schema import Config
from tandem.data.bound import TokenBound
from tandem.data.content import RowPrompt
from tandem.data.encoder import Encoder
from tandem.data.rows import Rows
from tandem.errors import InputError
from tandem.types import Prompt

logger = logging.getLogger(__name__)

_BATCH = 256
_FEW_ROWS = 1000  # so few are all tokenized at the start, which no chat template can mislead


def prompt_limit(config: Config, context: int | None, purpose: Literal["train", "eval"] = "train") -> int | None:
    """The longest prompt that the config allows, and that leaves room for a completion in the model's context."""
    section = "eval" if purpose == "eval" and config.eval.max_new_tokens else "rollout"
    new_tokens = getattr(config, section).max_new_tokens
    if context is not None and new_tokens >= context:
        limit = (
            "generator.max_context_tokens" if context == config.generator.max_context_tokens else "the model's context"
        )
        raise InputError(
            f"{section}.max_new_tokens: {new_tokens} leaves no room for a prompt in {limit} of {context} tokens. "
            "Lower it."
        )
    return min(filter(None, (config.data.max_prompt_tokens, context and context - new_tokens)), default=None)


class Prompts(Sequence[Prompt]):
    """The prompts of some rows. Each is tokenized when it is asked for, and none is longer than `max_tokens`."""

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        config: DataConfig,
        max_tokens: int | None,
        encoder: Encoder | None = None,
    ) -> None:
        """A run passes its `encoder`, so that all of its chats are rendered with one date."""
        if max_tokens is not None and max_tokens < 1:
            raise InputError("The model's context leaves no room for a prompt. Lower rollout.max_new_tokens.")
        self.encoder = encoder or Encoder(tokenizer, config)
        self._rows = rows
        self._limit = math.inf if max_tokens is None else max_tokens
        self._truncates = config.overlong == "truncate"
        self._kept = np.arange(len(rows))
        self.has_chats = False  # whether any prompt gets the chat template
        self._remarks: set[str] = set()
        overlong = np.fromiter(self._check(), dtype=np.int64)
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
        return list(map(self.prompt, range(len(self))[index])) if isinstance(index, slice) else self.prompt(index)

    def prompt(self, index: int) -> Prompt:
        """Read and tokenize one prompt."""
        index = int(self._kept[index])
        row = self._rows[index]
        prompt = self._rows.prompt(row)
        ids = self._encode(index, prompt)
        if len(ids) > self._limit:
            if not self._truncates:
                self._remark(index, "the chat template made the prompt longer than expected, so it is truncated.")
            ids = ids[-int(self._limit) :]  # the end holds the question and the assistant's header
        return Prompt(ids, prompt.content, row, self._rows.where(index))

    def _encode(self, index: int, prompt: RowPrompt) -> list[int]:
        try:
            return self.encoder.encode(prompt.content, prompt.options, self._limit)
        except InputError as error:
            raise InputError(f"{self._rows.where(index)}: {error}") from error

    def _check(self) -> Iterator[int]:
        """Looks at every prompt, and yields the rows that are too long.

        Rows without a bound are tokenized even with no limit, as they may be ones that the template refuses.
        """
        bound = TokenBound(self.encoder)
        prompts = self._rows.prompts()
        start = 0
        while batch := list(islice(prompts, _BATCH)):
            self._check_chats(batch, start)
            bounds = bound(batch) if len(self._rows) > _FEW_ROWS else [math.inf] * len(batch)
            for index, (prompt, most) in enumerate(zip(batch, bounds, strict=True), start):
                if most >= self._limit and len(self._encode(index, prompt)) > self._limit:
                    yield index
            start += len(batch)

    def _check_chats(self, batch: list[RowPrompt], start: int) -> None:
        """Warns where the chat template will not do what the user expects of it."""
        chat = self.encoder.chat
        if not self.has_chats and any(self.encoder.is_chat(prompt.content) for prompt in batch):
            self.has_chats = True
            if chat.markup.search(self.encoder.system_prompt or ""):
                logger.warning("data.system_prompt has chat markup, and the chat template adds it again. Remove it.")
        has_markup = self.has_chats and chat.markup.search("".join([text for p in batch for text in p.texts]))
        for index, prompt in enumerate(batch, start):
            if not (has_markup or prompt.options) or not self.encoder.is_chat(prompt.content):
                continue
            if chat.markup.search("".join(prompt.texts)):
                fix = "Set data.chat = false for such text." if isinstance(prompt.content, str) else "Remove it."
                self._remark(index, f"the prompt has chat markup, and the chat template wraps it a second time. {fix}")
            if "tools" in prompt.options and not chat.shows_tools:
                self._remark(index, "the row has tools, but the chat template does not show them to the model.")

    def _remark(self, index: int, remark: str) -> None:
        if remark not in self._remarks:
            self._remarks.add(remark)
            logger.warning("%s (and perhaps later rows): %s", self._rows.where(index), remark)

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
