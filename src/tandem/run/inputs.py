"""Everything that the user brings, opened and checked before PyTorch is even imported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from tandem.config.locations import check_model
from tandem.config.schema import Config
from tandem.data import Rows, open_rows
from tandem.errors import InputError
from tandem.rewards.scorer import Reward, Scorer


@dataclass(frozen=True)
class Supplied:
    """Python objects that take the place of what the config names."""

    rewards: Sequence[Reward] | None = None
    train_data: Any = None
    eval_data: Any = None
    model: Any = None
    tokenizer: Any = None
    reference_model: Any = None

    def names(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


class Inputs:
    """A context manager, because rewards have worker processes."""

    def __init__(self, config: Config, supplied: Supplied, needs: Literal["train", "eval"] | None) -> None:
        """`needs` is the data that the command cannot do without. With None, no data or reward is opened."""
        self.config, self.supplied = config, supplied
        self.train_rows = self._open("train", supplied.train_data, needs) if needs == "train" else None
        self.eval_rows = self._open("eval", supplied.eval_data, needs) if needs else None
        rewards = [] if needs is None else config.rewards if supplied.rewards is None else supplied.rewards
        if needs and not rewards:
            raise InputError('rewards: at least one is required. Add [[rewards]] with function = "rewards.py:name".')
        if supplied.model is None:
            check_model("model.name", config.model.name, config.model.revision)
        self.scorer = Scorer(rewards, config.data.chat_template_args)
        try:
            for rows in filter(None, (self.train_rows, self.eval_rows)):
                self.scorer.check_data(rows)
        except BaseException:
            self.scorer.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scorer.close()

    def _open(self, split: Literal["train", "eval"], supplied: Any, needs: str | None) -> Rows | None:
        source = getattr(self.config.data, split) if supplied is None else supplied
        if source is None and split == needs:
            raise InputError(
                f'data.{split}: is required. Name a file, a folder or a hub data set: {split} = "{split}.jsonl".'
            )
        return None if source is None else open_rows(source, self.config.data, split)
