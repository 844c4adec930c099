"""The `[[rewards]]` sections of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tandem.config.section import Code, Location, Seconds, Section

Bounded = Annotated[float, Field(ge=-1e12, le=1e12)]
Fallback = Literal["worst", "skip"] | Bounded  # what a sample gets in place of a score that it has broken


class RewardConfig(Section):
    """One reward function or reward model."""

    function: Code | None = None
    """Call this function. Give a built-in reward's name, `file.py:name` or `package.module:name`."""
    model: Location | None = None
    """Use this sequence-classification model instead of a function. Give a hub name or a folder."""
    revision: str = "main"
    """Use this branch, tag or commit of the reward model."""
    weight: Bounded = 1.0
    """The score is multiplied by this in the total reward."""
    name: str | None = None
    """The reward has this name in the metrics. The default is the name of the function or the model."""
    args: dict[str, Any] = {}
    """Pass these keyword arguments to the function."""
    sources: Annotated[list[str], Field(min_length=1)] | None = None
    """Score only the rows of the data sources with these names. By default all rows are scored."""
    timeout: Seconds = 60.0
    """A call of the function may take this many seconds."""
    on_timeout: Fallback = "worst"
    """A completion that times out gets this score: its group's `"worst"`, a number, or none with `"skip"`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("set either `function` or `model`")
        return self
