"""The prompts of all of a run's sources, and the stream that training takes them from."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tandem.data.columns import cells, spellings
from tandem.data.encoder import Encoder
from tandem.data.mix import Mix, Part
from tandem.data.prompts import FATES, OVERLONG_FIX, Prompts, PromptSequence
from tandem.data.rows import as_row
from tandem.data.stream import Interleaved, PromptAt, PromptStream, in_order
from tandem.errors import InputError
from tandem.types import Prompt, TrainerState, keyed_seed


class MixedPrompts(PromptSequence):
    """The prompts of all sources, one source after another."""

    def __init__(self, mix: Mix, encoder: Encoder, max_tokens: int | None) -> None:
        columns = list(dict.fromkeys(column for part in mix.parts for column in part.rows.columns))
        self.by_source: dict[str, _NamedPrompts] = {}
        for part in mix.parts:
            kind = _LivePrompts if part.live else _NamedPrompts
            self.by_source[part.name] = kind(part, columns, encoder, max_tokens)
        self.weights = [part.weight for part in mix.parts]
        self._sources = list(self.by_source.values())
        self._starts = [0, *accumulate(map(len, self._sources))]
        self.has_chats = any(prompts.has_chats for prompts in self._sources)

    def __len__(self) -> int:
        return self._starts[-1]

    def prompt(self, index: int) -> Prompt:
        source = bisect_right(self._starts, index) - 1
        return self._sources[source][index - self._starts[source]]


class _NamedPrompts(Prompts):
    """A source's prompts. They have the other sources' columns too, so a reward always gets the same keywords."""

    def __init__(self, part: Part, columns: list[str], encoder: Encoder, max_tokens: int | None) -> None:
        super().__init__(part.rows, encoder, part.settings, max_tokens)
        self._part = part
        self._columns = columns

    def prompt(self, index: int) -> Prompt:
        return self._named(super().prompt(index))

    def in_order(self, shuffle: bool, seed: int) -> PromptAt:
        """The prompts as training takes them."""
        return in_order(self, shuffle, seed)

    def _named(self, prompt: Prompt) -> Prompt:
        absent = {column: None for column in self._columns if column not in prompt.columns}
        return replace(prompt, columns=prompt.columns | absent, source_name=self._part.name)


class _LivePrompts(_NamedPrompts):
    """The prompts of data that is read as training goes. Each is checked when its turn comes."""

    def __len__(self) -> int:
        return self._part.size

    def in_order(self, shuffle: bool, seed: int) -> PromptAt:
        return self._prompt_at  # its reader has its own order

    def _prompt_at(self, position: int, state: TrainerState) -> Prompt | None:
        assert self._part.live
        where, value = self._part.live.read(position, state)
        row = as_row(value, self._rows.field.columns[0], where)
        prompt = self._rows.field.read(row, where)
        self._render(prompt)
        tokens = self._encode(prompt)
        if len(tokens) > self._limit:
            policy = self._part.settings.overlong
            if policy == "error":
                raise InputError(f"{where}: the prompt is longer than {self._limit:,} tokens. {OVERLONG_FIX}")
            self._warn_once(where, f"this prompt and any later one of over {self._limit:,} tokens is {FATES[policy]}.")
            if policy == "drop":
                return None
        return self._named(self._fitted(prompt, tokens, cells(row, spellings(row))))

    def _overlong_rows(self) -> Iterator[int]:
        self._render(first := next(self._rows.prompts()))
        self._encode(first)
        return iter(())


def stream_of(prompts: Sequence[Prompt], shuffle: bool, seed: int) -> PromptStream:
    """The prompts in a run's order. A single source has the same order with a name as without."""
    if not isinstance(prompts, MixedPrompts):
        return PromptStream(in_order(prompts, shuffle, seed), len(prompts))
    sources = [
        source.in_order(shuffle, keyed_seed(seed, name) if len(prompts.by_source) > 1 else seed)
        for name, source in prompts.by_source.items()
    ]
    return PromptStream(Interleaved(sources, prompts.weights), len(prompts))
