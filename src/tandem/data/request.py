"""What a reader needs to know about the data it is asked for."""

from collections.abc import Collection
from typing import Literal

from tandem.config.data import DataConfig
from tandem.config.sources import locations
from tandem.data.content import PromptField
from tandem.errors import InputError, did_you_mean

_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


class DataRequest:
    """The split and the prompt's columns that `data.train` or `data.eval` asks for."""

    def __init__(
        self, config: DataConfig, purpose: Literal["train", "eval"], key: str | None = None, needs_prompts: bool = True
    ) -> None:
        """`key` is the source's place in the config, if it is one of several."""
        self.config = config
        self.key = key or f"data.{purpose}"
        self._split_key = f"{key}.split" if key and key[-1].isdecimal() else f"data.{purpose}_split"
        self.split = config.train_split if purpose == "train" else config.eval_split
        self.revision = config.train_revision if purpose == "train" else config.eval_revision
        self.other_sources = locations(config.eval if purpose == "train" else config.train)
        self._serves_both = not set(locations(config.train)).isdisjoint(locations(config.eval))
        self.split_names = list(dict.fromkeys((config.train_split, config.eval_split, *_USUAL_SPLITS)))
        self.field = PromptField(config, is_optional=not needs_prompts)

    def choose_split(self, found: Collection[str]) -> str:
        """The one of `found` to read."""
        if self.split in found:
            return self.split
        # A lone split needs no name, unless the run would then be evaluated on what it trains on.
        if len(found) == 1 and not self._serves_both:
            return next(iter(found))
        raise InputError(
            f"{self.key} has no split {self.split!r}. Splits found: {', '.join(map(repr, found)) or 'none'}."
            f"{did_you_mean(self.split, found)} Set {self._split_key}."
        )
