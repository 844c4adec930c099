"""Rows as prompts, with the over-long ones dealt with."""

import logging
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import overload

import numpy as np

from tandem.config.data import DataConfig
from tandem.config.schema import Config
from tandem.data.columns import Row
from tandem.data.content import RowPrompt, located, text_of
from tandem.data.encoder import Encoder
from tandem.data.request import Purpose
from tandem.data.rows import Rows
from tandem.errors import InputError
from tandem.types import Prompt, Tokens

logger = logging.getLogger(__name__)

FATES = {"drop": "dropped", "truncate": "truncated to the end"}
OVERLONG_FIX = (
    "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is the limit, "
    'or set data.overlong = "truncate".'
)
_BATCH = 256
_LONG_TEXT = 2**13  # characters; a batch of longer texts would take much memory


def prompt_limit(config: Config, context: int | None, purpose: Purpose = "train") -> int | None:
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


class PromptSequence(Sequence[Prompt]):
    """Prompts that are made when they are asked for."""

    @abstractmethod
    def prompt(self, index: int) -> Prompt:
        """Read and tokenize one prompt."""

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        chosen = range(len(self))[index]
        return self.prompt(chosen) if isinstance(chosen, int) else list(map(self.prompt, chosen))


class Prompts(PromptSequence):
    """The prompts of some rows, of which none is longer than `max_tokens`."""

    def __init__(self, rows: Rows, encoder: Encoder, config: DataConfig, max_tokens: int | None) -> None:
        self.encoder = encoder
        self.has_chats = False  # whether any prompt gets the chat template
        self._rows = rows
        self._limit = max_tokens or sys.maxsize
        self._chat = config.chat
        self._truncates = config.overlong == "truncate"
        self._warned: set[str] = set()
        overlong = list(self._overlong_rows())
        self.overlong = len(overlong)
        if overlong:
            self._report(overlong, config.overlong)
        self._kept = np.delete(np.arange(len(rows)), overlong if config.overlong == "drop" else [])

    def __len__(self) -> int:
        return len(self._kept)

    def prompt(self, index: int) -> Prompt:
        index = int(self._kept[index])
        prompt = self._rows.prompt(index)
        return self._fitted(prompt, self._encode(prompt), self._rows[index])

    def _encode(self, prompt: RowPrompt) -> Tokens:
        with located(prompt.where):
            return self.encoder.tokens(prompt.shown, prompt.options, self._limit)

    def _fitted(self, prompt: RowPrompt, tokens: Tokens, columns: Row) -> Prompt:
        """Make the prompt, less its start if it is too long. The end holds the question and the assistant's header."""
        if len(tokens) > self._limit:
            with located(prompt.where):
                tokens = self.encoder.without(tokens, slice(0, len(tokens) - self._limit))
        return Prompt(tokens.ids, prompt.content, columns, prompt.where, images=tokens.images)

    def _overlong_rows(self) -> Iterator[int]:
        """Tokenizes every prompt, many at a time, and yields the rows that are too long."""
        tokenizer = self.encoder.tokenizer
        surely_fits = self._limit - tokenizer.num_special_tokens_to_add()
        placeholder = self.encoder.processor and self.encoder.processor.placeholder
        prompts = enumerate(self._rows.prompts())
        while batch := dict(islice(prompts, _BATCH)):
            texts = [text if len(text) < _LONG_TEXT else "" for text in map(self._render, batch.values())]
            batch_ids = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for (index, prompt), ids in zip(batch.items(), batch_ids, strict=True):
                is_plain = 0 < len(ids) <= surely_fits and not prompt.images and placeholder not in ids
                if not is_plain and len(tokens := self._encode(prompt)) > self._limit:
                    if self._truncates:
                        self._fitted(prompt, tokens, {})  # it may refuse
                    yield index

    def _render(self, prompt: RowPrompt) -> str:
        """Renders a prompt, and warns where the chat template will not do what the user expects of it."""
        chat = self.encoder.chat
        if self.encoder.is_chat(prompt.shown):
            self.has_chats = True
            if chat.markup.search(self.encoder.system_prompt or ""):
                self._warn_once("data.system_prompt", "it has chat markup, which the template adds again. Remove it.")
            if self._chat == "auto" and isinstance(prompt.content, str) and chat.markup.match(prompt.content):
                raise InputError(
                    f"{prompt.where}: the prompt starts with chat markup, so it seems to be rendered already. Set "
                    "data.chat = false to use it as it is, or data.chat = true to put it in a user's turn all the same."
                )
            if chat.markup.search(text_of(prompt.content)):
                self._warn_once(prompt.where, "the prompt has chat markup, and is wrapped a second time.")
            if "tools" in prompt.options and not chat.shows_tools:
                self._warn_once(prompt.where, "the row has tools, but the chat template does not show them.")
        with located(prompt.where):
            return self.encoder.render(prompt.shown, prompt.options)

    def _warn_once(self, where: str, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s: %s", where, warning)

    def _report(self, overlong: list[int], policy: str) -> None:
        finding = (
            f"{self._rows.name}: {len(overlong):,} of {len(self._rows):,} prompts are longer than {self._limit:,} "
            f"tokens (the first: {self._rows.where(overlong[0])})"
        )
        if policy == "error" or (policy == "drop" and len(overlong) == len(self._rows)):
            raise InputError(f"{finding}. {OVERLONG_FIX}")
        logger.warning("%s and are %s.", finding, FATES[policy])
