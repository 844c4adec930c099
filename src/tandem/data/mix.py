"""Opens the sources of `data.train` or `data.eval`."""

import os
from dataclasses import dataclass, replace
from typing import Any

from tandem.config.data import DataConfig
from tandem.config.locations import is_function_name
from tandem.config.sources import SourceConfig, check_names
from tandem.data.content import located
from tandem.data.live import LiveRows, RunStart, held_out_rows, live_rows
from tandem.data.objects import holds_sets, read_object, unwrap
from tandem.data.request import DataRequest, Purpose
from tandem.data.rows import Rows
from tandem.data.sources import read_location
from tandem.errors import InputError
from tandem.system.user_code import load_object
from tandem.types import keyed_seed


class NamedSets(dict[str, Any]):
    """Sets of data by name. A plain dict that has the name of a split among its keys is read as one set's splits."""


@dataclass(frozen=True)
class Part:
    """One source of a mix."""

    name: str  # empty for a single source that was given without a list
    rows: Rows  # of data that is read as training goes, only the first, against which the rewards are checked
    settings: DataConfig  # with the source's own prompt column or template
    weight: float = 1.0
    live: LiveRows | None = None

    @property
    def size(self) -> int:
        """The rows in one of its epochs."""
        return self.live.length if self.live else len(self.rows)


@dataclass(frozen=True)
class Mix:
    """The rows of `data.train` or `data.eval`, by source."""

    parts: list[Part]

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def has_images(self) -> bool:
        """Whether any row that has been read has an image."""
        return any(part.rows.image_digests for part in self.parts)


def open_mix(
    given: Any, config: DataConfig, purpose: Purpose, needs_prompts: bool = True, start: RunStart | None = None
) -> Mix:
    """Read and check one source, the config's list of them, or a dict of evaluation sets."""
    start = start or RunStart()
    if given is getattr(config, purpose) and isinstance(given, list):
        return Mix([_open_entry(entry, config, purpose, index, start) for index, entry in enumerate(given)])
    whole = DataRequest(config, purpose, None, needs_prompts)
    if not isinstance(given, NamedSets) and not (purpose == "eval" and holds_sets(given, whole)):
        return Mix([_open_part("", given, whole, start)])
    try:
        check_names(list(map(str, given)))
    except ValueError as error:
        raise InputError(f"data.{purpose}: {error}.") from None
    if not given:
        raise InputError(f"data.{purpose} has no sets. Give it at least one.")
    requests = {name: DataRequest(config, purpose, f"data.{purpose}[{name!r}]", needs_prompts) for name in given}
    return Mix([_open_part(str(name), given[name], request, start) for name, request in requests.items()])


def open_rows(source: Any, config: DataConfig, purpose: Purpose) -> Rows:
    """Read and check one source whose rows are fixed."""
    return _open_part("", source, DataRequest(config, purpose), RunStart()).rows


def _open_entry(entry: SourceConfig, config: DataConfig, purpose: Purpose, index: int, start: RunStart) -> Part:
    own = {purpose: entry.source, f"{purpose}_split": entry.split or getattr(config, f"{purpose}_split")}
    own[f"{purpose}_revision"] = entry.revision or getattr(config, f"{purpose}_revision")
    own["subset"] = entry.subset or config.subset
    if entry.prompt_column or entry.prompt_template:
        own |= {"prompt_column": entry.prompt_column or config.prompt_column, "prompt_template": entry.prompt_template}
    request = DataRequest(config.model_copy(update=own), purpose, f"data.{purpose}.{index}")
    if len(getattr(config, purpose)) > 1:
        start = replace(start, seed=keyed_seed(start.seed, entry.name))
    return replace(_open_part(entry.name, entry.source, request, start), weight=entry.weight)


def _open_part(name: str, source: Any, request: DataRequest, start: RunStart) -> Part:
    settings = request.config
    if isinstance(source, str) and is_function_name(source):
        with located(request.key):
            source = load_object(source)
    if isinstance(source, str | os.PathLike):
        return Part(name, read_location(os.fspath(source), request), settings)
    data, place = unwrap(source, request.key, request)
    if request.purpose == "train" and (live := live_rows(data, place, start, settings.shuffle)):
        return Part(name, Rows.of([live.read(0, start.state)], request), settings, live=live)
    if request.purpose == "eval" and (records := held_out_rows(data, place, start)) is not None:
        return Part(name, Rows.of(records, request), settings)
    return Part(name, read_object(data, place, request), settings)
