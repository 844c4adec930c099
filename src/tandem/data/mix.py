"""Data from several named sources: their rows, their prompts, and the order in which a run takes them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, overload

from tandem.config.data import DataConfig
from tandem.config.sources import SourceConfig, check_names
from tandem.data.encoder import Encoder
from tandem.data.formats.objects import holds_sets
from tandem.data.prompts import Prompts
from tandem.data.request import DataRequest
from tandem.data.rows import Rows
from tandem.data.sources import open_rows
from tandem.data.stream import PromptStream
from tandem.errors import InputError
from tandem.types import Prompt, keyed_seed


class NamedSets(dict[str, Any]):
    """Sets of data by name. A plain dict that has the name of a split among its keys is read as one set's splits."""


@dataclass(frozen=True)
class Part:
    """One source of a mix."""

    name: str  # empty for a single source that was given without a list
    rows: Rows
    settings: DataConfig  # with the source's own prompt column or template
    weight: float = 1.0


@dataclass(frozen=True)
class Mix:
    """The rows of `data.train` or `data.eval`, by source."""

    parts: list[Part]

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self.parts)


def open_mix(given: Any, config: DataConfig, purpose: Literal["train", "eval"], needs_prompts: bool = True) -> Mix:
    """Read and check one source, the config's list of them, or a dict of evaluation sets."""
    if given is getattr(config, purpose) and isinstance(given, list):
        return Mix([_open_entry(entry, config, purpose, index) for index, entry in enumerate(given)])
    if isinstance(given, NamedSets) or (purpose == "eval" and holds_sets(given, DataRequest(config, purpose))):
        try:
            check_names(list(map(str, given)))
        except ValueError as error:
            raise InputError(f"data.{purpose}: {error}.") from None
        if not given:
            raise InputError(f"data.{purpose} has no sets. Give it at least one.")
        opened = {
            name: open_rows(rows, config, purpose, f"data.{purpose}[{name!r}]", needs_prompts)
            for name, rows in given.items()
        }
        return Mix([Part(str(name), rows, config) for name, rows in opened.items()])
    return Mix([Part("", open_rows(given, config, purpose, None, needs_prompts), config)])


def _open_entry(entry: SourceConfig, config: DataConfig, purpose: Literal["train", "eval"], index: int) -> Part:
    own = {purpose: entry.source, f"{purpose}_split": entry.split or getattr(config, f"{purpose}_split")}
    own[f"{purpose}_revision"] = entry.revision or getattr(config, f"{purpose}_revision")
    own["subset"] = entry.subset or config.subset
    if entry.prompt_column or entry.prompt_template:
        own |= {"prompt_column": entry.prompt_column or config.prompt_column, "prompt_template": entry.prompt_template}
    settings = config.model_copy(update=own)
    rows = open_rows(entry.source, settings, purpose, f"data.{purpose}.{index}")
    return Part(entry.name, rows, settings, entry.weight)


class MixedPrompts(Sequence[Prompt]):
    """The prompts of all sources, one source after another. Each has its source's name, and the columns of all."""

    def __init__(self, mix: Mix, encoder: Encoder, max_tokens: int | None) -> None:
        columns = [column for part in mix.parts for column in part.rows.columns]
        self.by_source = {part.name: _NamedPrompts(part, columns, encoder, max_tokens) for part in mix.parts}
        self.weights = {part.name: part.weight for part in mix.parts}
        self.has_chats = any(prompts.has_chats for prompts in self.by_source.values())

    def __len__(self) -> int:
        return sum(map(len, self.by_source.values()))

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        for prompts in self.by_source.values():
            if index < len(prompts):
                break
            index -= len(prompts)
        return prompts[index]


class _NamedPrompts(Prompts):
    """A source's prompts. They have the other sources' columns too, so a reward always gets the same keywords."""

    def __init__(self, part: Part, columns: list[str], encoder: Encoder, max_tokens: int | None) -> None:
        super().__init__(part.rows, encoder.tokenizer, part.settings, max_tokens, encoder)
        self._name = part.name
        self._absent = dict.fromkeys(column for column in columns if column not in part.rows.columns)

    def prompt(self, index: int) -> Prompt:
        prompt = super().prompt(index)
        return replace(prompt, columns=prompt.columns | self._absent, source_name=self._name)


class MixedStream(PromptStream):
    """Takes from the sources in turn, in the proportion of their weights. Each goes through epochs of its own."""

    def __init__(
        self, by_source: Mapping[str, Sequence[Prompt]], weights: Mapping[str, float], shuffle: bool, seed: int
    ) -> None:
        super().__init__((), shuffle, seed)
        self._streams = [PromptStream(prompts, shuffle, keyed_seed(seed, name)) for name, prompts in by_source.items()]
        self._weights = [Fraction(weights[name]) for name in by_source]

    @property
    def epoch(self) -> float:
        """The prompts taken so far, over those of all sources together."""
        return self.position / sum(len(stream.prompts) for stream in self._streams)

    def take(self, n: int) -> list[Prompt]:
        taken = []
        for _, (source, count) in zip(range(n), turns(self._weights, self.position), strict=False):
            self._streams[source].position = count
            taken += self._streams[source].take(1)
        self.position += n
        return taken


def turns(weights: Sequence[Fraction], start: int) -> Iterator[tuple[int, int]]:
    """From a position on, yield whose turn it is, and how many turns that source has had before.

    Turn k of a source falls at the time (k + 1/2) / weight, so each source's turns are evenly spaced.
    """
    time = max(0, start - len(weights)) / sum(weights)  # no more than `start` turns have fallen by then
    counts = [math.floor(time * weight + Fraction(1, 2)) for weight in weights]
    while True:
        source = min(range(len(weights)), key=lambda index: (2 * counts[index] + 1) / weights[index])
        if sum(counts) >= start:
            yield source, counts[source]
        counts[source] += 1


def stream_of(prompts: Sequence[Prompt], shuffle: bool, seed: int) -> PromptStream:
    """The prompts in a run's order. A single source has the same order with a name as without."""
    if isinstance(prompts, MixedPrompts) and len(prompts.by_source) > 1:
        return MixedStream(prompts.by_source, prompts.weights, shuffle, seed)
    return PromptStream(prompts, shuffle, seed)
