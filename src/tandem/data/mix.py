"""Data from several named sources: their rows and their prompts."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from tandem.config.data import DataConfig
from tandem.config.sources import SourceConfig, check_names
from tandem.data.encoder import Encoder
from tandem.data.objects import holds_sets
from tandem.data.prompts import Prompts, PromptSequence
from tandem.data.request import DataRequest, Purpose
from tandem.data.rows import Rows
from tandem.data.sources import open_rows
from tandem.data.stream import MixedStream, PromptStream
from tandem.errors import InputError
from tandem.types import Prompt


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


def open_mix(given: Any, config: DataConfig, purpose: Purpose, needs_prompts: bool = True) -> Mix:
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


def _open_entry(entry: SourceConfig, config: DataConfig, purpose: Purpose, index: int) -> Part:
    own = {purpose: entry.source, f"{purpose}_split": entry.split or getattr(config, f"{purpose}_split")}
    own[f"{purpose}_revision"] = entry.revision or getattr(config, f"{purpose}_revision")
    own["subset"] = entry.subset or config.subset
    if entry.prompt_column or entry.prompt_template:
        own |= {"prompt_column": entry.prompt_column or config.prompt_column, "prompt_template": entry.prompt_template}
    settings = config.model_copy(update=own)
    rows = open_rows(entry.source, settings, purpose, f"data.{purpose}.{index}")
    return Part(entry.name, rows, settings, entry.weight)


class MixedPrompts(PromptSequence):
    """The prompts of all sources, one source after another."""

    def __init__(self, mix: Mix, encoder: Encoder, max_tokens: int | None) -> None:
        columns = list(dict.fromkeys(column for part in mix.parts for column in part.rows.columns))
        self.by_source = {part.name: _NamedPrompts(part, columns, encoder, max_tokens) for part in mix.parts}
        self.weights = {part.name: part.weight for part in mix.parts}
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
        super().__init__(part.rows, encoder.tokenizer, part.settings, max_tokens, encoder)
        self._name = part.name
        self._columns = columns

    def prompt(self, index: int) -> Prompt:
        prompt = super().prompt(index)
        absent = {column: None for column in self._columns if column not in prompt.columns}
        return replace(prompt, columns=prompt.columns | absent, source_name=self._name)


def stream_of(prompts: Sequence[Prompt], shuffle: bool, seed: int) -> PromptStream:
    """The prompts in a run's order. A single source has the same order with a name as without."""
    if isinstance(prompts, MixedPrompts) and len(prompts.by_source) > 1:
        return MixedStream(prompts.by_source, prompts.weights, shuffle, seed)
    return PromptStream(prompts, shuffle, seed)
