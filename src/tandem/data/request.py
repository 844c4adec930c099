"""What a reader needs to know about the data it is asked for."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from tandem.config.data import DataConfig
from tandem.config.sources import locations
from tandem.data.content import PromptField
from tandem.errors import InputError, did_you_mean

Purpose = Literal["train", "eval"]
_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


class DataRequest:
    """The split and the prompt's columns that `data.train` or `data.eval` asks for."""

    def __init__(
        self, config: DataConfig, purpose: Purpose, key: str | None = None, needs_prompts: bool = True
    ) -> None:
        """`key` is the source's place in the config, if it is one of several."""
        self.config = config
        self.purpose = purpose
        self.key = key or f"data.{purpose}"
        self.name = self.key  # for messages; the path is added where there is one
        self.folder = Path()  # where the paths of images start, in rows that come from no file of their own
        self._split_key = f"{key}.split" if key and key[-1].isdecimal() else f"data.{purpose}_split"
        self.split = getattr(config, f"{purpose}_split")
        self.revision = getattr(config, f"{purpose}_revision")
        self.split_names = list(dict.fromkeys((config.train_split, config.eval_split, *_USUAL_SPLITS)))
        self.field = PromptField(config, is_optional=not needs_prompts)
        self._other_sources = config.eval if purpose == "train" else config.train

    @property
    def other_locations(self) -> set[str]:
        """Where the evaluation data is if this is training data, and the other way round."""
        return set(locations(self._other_sources))

    def choose_split(self, found: Collection[str]) -> str:
        """The one of `found` to read."""
        if self.split in found:
            return self.split
        # A lone split needs no name, unless the run would then be evaluated on what it trains on.
        if len(found) == 1 and set(locations(self.config.train)).isdisjoint(locations(self.config.eval)):
            return next(iter(found))
        raise InputError(
            f"{self.key} has no split {self.split!r}. Splits found: {', '.join(map(repr, found)) or 'none'}."
            f"{did_you_mean(self.split, found)} Set {self._split_key}."
        )
