"""Data that is read as training goes, so that it can be endless, or follow a curriculum."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from tandem.data.objects import is_a, read_all
from tandem.data.rows import Record
from tandem.data.stream import Order
from tandem.errors import InputError
from tandem.system.seeding import seeded
from tandem.types import TrainerState, keyed_seed

logger = logging.getLogger(__name__)

_TRAINING_SEEDS = 2**31  # held-out rows get those above. All are below 2**32, which is as far as NumPy's go.


@dataclass(frozen=True)
class RunStart:
    """What such data needs to know of the run."""

    seed: int = 0
    state: TrainerState = field(default_factory=TrainerState)  # before the first step
    train_prompts: int | None = None  # the prompts of all its steps; None if its length is given in epochs
    eval_prompts: int | None = None  # `eval.max_prompts`


class LiveRows(ABC):
    """Training rows that are made when they are needed, with `random`, NumPy and PyTorch seeded for each."""

    code: Any = None  # the function or class that makes the rows, if it is the user's
    stored_rows: Iterable[Any] = ()  # what it makes them from, if that can be seen

    def __init__(self, data: Any, name: str, start: RunStart) -> None:
        self._data = data
        self._name = name
        self._seed = start.seed
        self.has_epochs = isinstance(data, Sized)
        if not self.has_epochs and not start.train_prompts:
            raise InputError(f"run.steps: is required, because {name} has no length to count epochs by.")
        self.length = len(data) if self.has_epochs else start.train_prompts or 0  # of an epoch, or else of the run
        if not self.length:
            raise InputError(f"{name} has no rows. Give it at least one prompt.")

    @abstractmethod
    def read(self, position: int, state: TrainerState) -> Record:
        """The row that follows `position` others in the run."""


class GeneratedRows(LiveRows):
    """The rows of a function `row(seed, trainer_state)`."""

    def __init__(self, function: Callable[..., Any], name: str, start: RunStart) -> None:
        super().__init__(function, name, start)
        self.code = function

    def read(self, position: int, state: TrainerState) -> Record:
        return _generate(self._data, self._name, (keyed_seed(self._seed, "rows") + position) % _TRAINING_SEEDS, state)


class IndexedRows(LiveRows):
    """The rows of a torch `Dataset`, or of a `datasets.Dataset` with a transform, in the order that a list's have."""

    def __init__(self, data: Any, name: str, start: RunStart, shuffle: bool) -> None:
        super().__init__(data, name, start)
        self._order = Order(self.length, shuffle, start.seed)
        self.code = type(data)
        if is_a(data, "datasets", "Dataset"):
            self.code, self.stored_rows = data.format["format_kwargs"]["transform"], data.with_format(None)

    def read(self, position: int, state: TrainerState) -> Record:
        index = self._order.index(position)
        with seeded(keyed_seed(self._seed, "rows", position)):
            return f"{self._name}, row {index + 1}", self._data[index]


class StreamedRows(LiveRows):
    """The rows of an `IterableDataset`, which starts again whenever it ends."""

    def __init__(self, data: Any, name: str, start: RunStart, shuffle: bool) -> None:
        super().__init__(data, name, start)
        if not is_a(data, "datasets", "IterableDataset"):
            self.code = type(data)
        elif shuffle:
            self._data = data.shuffle(seed=start.seed)
            logger.warning(f"data.shuffle: {name} is read 1,000 rows ahead, to shuffle it. A curriculum needs it off.")
        self._rows = self._epochs()
        self._taken = 0
        self._last: Record = (name, None)

    def read(self, position: int, state: TrainerState) -> Record:
        if position < self._taken - 1:  # a batch is sampled again, because its servers were lost
            self._rows, self._taken = self._epochs(), 0
        while self._taken <= position:  # a resumed run passes over the rows that it has had
            with seeded(keyed_seed(self._seed, "rows", self._taken)):
                self._last = next(self._rows)
            self._taken += 1
        return self._last

    def _epochs(self) -> Iterator[Record]:
        for epoch in count():
            if hasattr(self._data, "set_epoch"):
                self._data.set_epoch(epoch)
            number = 0
            for number, row in enumerate(self._data, 1):
                yield f"{self._name}, row {number}", row
            if not number:
                raise InputError(f"{self._name} gives no rows in epoch {epoch + 1}. It must give some in each.")


def live_rows(data: Any, name: str, start: RunStart, shuffle: bool) -> LiveRows | None:
    """The reader for this kind of training data, or None if its rows are fixed."""
    if _is_function(data):
        return GeneratedRows(data, name, start)
    if _is_stream(data):
        return StreamedRows(data, name, start, shuffle)
    return IndexedRows(data, name, start, shuffle) if _is_indexed(data) else None


def held_out_rows(data: Any, name: str, start: RunStart) -> list[Record] | None:
    """The rows of such data as evaluation data. They are read once, so that scores can be compared."""
    if _is_function(data):
        if not start.eval_prompts:
            raise InputError(f"eval.max_prompts: is required, to say how many rows {name} is to make.")
        return [_generate(data, name, _TRAINING_SEEDS + index, start.state) for index in range(start.eval_prompts)]
    if not _is_stream(data) and not _is_indexed(data):
        return None
    rows = iter(data) if _is_stream(data) else (data[index] for index in range(len(data)))
    with seeded(_TRAINING_SEEDS):
        return read_all(islice(rows, start.eval_prompts), name)


def _generate(function: Callable[..., Any], name: str, seed: int, state: TrainerState) -> Record:
    try:
        inspect.signature(function).bind(seed, state)
    except TypeError:
        raise InputError(f"{name} must take two arguments, as in `def row(seed, trainer_state)`.") from None
    with seeded(seed):
        return f"{name}, seed {seed}", function(seed, replace(state))


def _is_function(data: Any) -> bool:
    return callable(data) and not isinstance(data, Iterable | Sized)


def _is_stream(data: Any) -> bool:
    return is_a(data, "datasets", "IterableDataset") or is_a(data, "torch.utils.data", "IterableDataset")


def _is_indexed(data: Any) -> bool:
    if is_a(data, "datasets", "Dataset"):
        return data.format["type"] == "custom"
    if not isinstance(data, Sized) or is_a(data, "pyarrow", "Table"):
        return False
    return is_a(data, "torch.utils.data", "Dataset") or (hasattr(data, "__getitem__") and not hasattr(data, "__iter__"))
