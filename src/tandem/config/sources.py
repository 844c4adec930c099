"""The entries of `data.train` and `data.eval`, where these are lists of sources."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag, model_validator

from tandem.config.section import Location, Section

# `eval/time/reward` could otherwise be the reward of a set, or the time that rewards took.
METRIC_GROUPS = ("rewards", "completions", "time", "engine")
ONE = "one source"  # pydantic puts these two into the places of its errors
SEVERAL = "several sources"


class SourceConfig(Section):
    """One of several sources of data."""

    source: Location
    """Read this file, folder, hub data set or function."""
    name: str = ""
    """The source has this name in metrics and in a reward's `sources`. The default is the name of its file."""
    weight: Annotated[float, Field(ge=1e-9, le=1e9)] = 1.0
    """The source's share of the training prompts is in proportion to this. Evaluation ignores it."""
    split: str | None = None
    """Use this split in place of `data.train_split` or `data.eval_split`."""
    revision: str | None = None
    """Use this revision in place of `data.train_revision` or `data.eval_revision`."""
    subset: str | None = None
    """Use this configuration in place of `data.subset`."""
    prompt_column: str | None = None
    """Take the prompt from this column, in place of `data.prompt_column` or `data.prompt_template`."""
    prompt_template: str | None = None
    """Build the prompt with this template, in place of `data.prompt_template`."""

    @model_validator(mode="before")
    @classmethod
    def _with_name(cls, values: Any) -> Any:
        values = {"source": values} if isinstance(values, str | Path) else values
        if isinstance(values, dict) and values.get("name") in (None, ""):
            file = Path(str(values.get("source") or "source")).name.removesuffix(".gz")
            return values | {"name": Path(file).stem or "source"}
        return values


def check_names(names: list[str]) -> None:
    """Raise ValueError unless each source can be told from the others, and from Tandem's own metrics."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} sources are named {name!r}; give each its own `name`")
        if name in METRIC_GROUPS or not name:
            raise ValueError(f"a source cannot be named {name!r}, which Tandem uses in metrics; give it another `name`")


def locations(sources: str | list[SourceConfig] | None) -> list[str]:
    """Where each source is."""
    return [] if sources is None else [sources] if isinstance(sources, str) else [one.source for one in sources]


Sources = Annotated[
    Annotated[Location, Tag(ONE)] | Annotated[list[SourceConfig], Field(min_length=1), Tag(SEVERAL)],
    Discriminator(lambda value: SEVERAL if isinstance(value, list | dict) else ONE),
]
