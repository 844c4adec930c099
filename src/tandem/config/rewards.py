"""The `[[rewards]]` sections of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tandem.config.section import Code, Location, Seconds, Section

Bounded = Annotated[float, Field(ge=-1e12, le=1e12)]
Fallback = Literal["worst", "skip"] | Bounded  # what a sample gets in place of a score that it has broken


class RewardConfig(Section):
    """One reward function or reward model."""

    function: Code | None = None
    """A built-in name, `file.py:name` or `package.module:name`."""
    model: Location | None = None
    """In place of a function: a sequence-classification model, by hub name or folder."""
    revision: str = "main"
    """For `model`: the hub branch, tag or commit."""
    weight: Bounded = 1.0
    """Its factor in the total reward."""
    name: str | None = None
    """Its name in metrics. Unset: the function's or the model's."""
    args: dict[str, Any] = {}
    """Extra keywords for the function."""
    sources: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the sources, of training and of evaluation, whose rows it scores. Unset: all."""
    timeout: Seconds = 60.0
    """Seconds a call may take."""
    on_timeout: Fallback = "worst"
    """The score of a completion that times out: `"worst"` in its group, a number, or `"skip"` to leave it out."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("set either `function` or `model`")
        return self
