"""The first phase of a start: all that the user brings is opened and checked before PyTorch is even imported."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tandem.config.locations import check_model
from tandem.config.schema import Config
from tandem.data import Rows, open_rows
from tandem.errors import InputError
from tandem.launch.devices import place
from tandem.launch.ranks import Ranks
from tandem.monitor.status_lines import StatusLines
from tandem.rewards.scorer import Reward, Scorer
from tandem.servers.checks import check_generator
from tandem.system import status
from tandem.system.storage import naming_a_full_disk
from tandem.types import Placement

Needs = Literal["train", "eval"] | None  # the data that a command cannot do without; with None, no data or reward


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
        """The fields that are set."""
        return [name for name, value in vars(self).items() if value is not None]


@dataclass(frozen=True)
class Inputs:
    """A config with its data and rewards, checked."""

    config: Config
    supplied: Supplied
    train_rows: Rows | None
    eval_rows: Rows | None
    scorer: Scorer


@dataclass(frozen=True)
class Hardware:
    """Who will run where on this machine, and the trainer's other ranks, which have not started yet."""

    placement: Placement
    ranks: Ranks


@contextmanager
def prepare(config: Config, supplied: Supplied, needs: Needs) -> Iterator[tuple[Inputs, Hardware]]:
    """Check all that a command needs to run on this machine."""
    placement = place(config)
    check_generator(config)
    with (
        naming_a_full_disk(Path(config.run.dir or ".")),
        StatusLines(stderr=needs != "train"),
        Ranks(config.trainer.parallel.processes, placement.trainer) as ranks,
        open_inputs(config, supplied, needs) as inputs,
    ):
        yield inputs, Hardware(placement, ranks)


@contextmanager
def open_inputs(config: Config, supplied: Supplied, needs: Needs) -> Iterator[Inputs]:
    """Open the data and the rewards, and check them against each other. The rewards' workers end with the block."""
    train_rows = _open_rows(config, "train", supplied.train_data, needs) if needs == "train" else None
    eval_rows = _open_rows(config, "eval", supplied.eval_data, needs) if needs else None
    rewards = [] if needs is None else config.rewards if supplied.rewards is None else supplied.rewards
    if needs and not rewards:
        raise InputError('rewards: at least one is required. Add [[rewards]] with function = "rewards.py:name".')
    if supplied.model is None:
        check_model("model.name", config.model.name, config.model.revision)
    with Scorer(rewards, config.data.chat_template_args) as scorer:
        for rows in filter(None, (train_rows, eval_rows)):
            with status.doing("checking the rewards against the data"):
                scorer.check_data(rows)
        yield Inputs(config, supplied, train_rows, eval_rows, scorer)


@status.doing("reading the data")
def _open_rows(config: Config, split: Literal["train", "eval"], supplied: Any, needs: Needs) -> Rows | None:
    source = getattr(config.data, split) if supplied is None else supplied
    if source is None and split == needs:
        raise InputError(
            f'data.{split}: is required. Name a file, a folder or a hub data set: {split} = "{split}.jsonl".'
        )
    return None if source is None else open_rows(source, config.data, split)
