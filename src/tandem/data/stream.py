"""The order in which a run visits its prompts."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import count, islice

import numpy as np

from tandem.errors import InputError
from tandem.types import Prompt, TrainerState

# Gives the prompt that follows so many others, or None if that one is too long and is dropped.
PromptAt = Callable[[int, TrainerState], Prompt | None]
MAX_DROPPED = 1000  # in a row


class PromptStream:
    """The prompts of a run. What comes next depends on `position` and the run's state alone, so resuming is exact."""

    def __init__(self, prompt_at: PromptAt, epoch_size: int) -> None:
        self.position = 0  # prompts taken so far, with those that were dropped on the way
        self._prompt_at = prompt_at
        self._epoch_size = epoch_size

    @property
    def epoch(self) -> float:
        """The passes over the data so far."""
        return self.position / self._epoch_size

    def take(self, n: int, state: TrainerState) -> list[Prompt]:
        """The next `n` prompts, going on into later epochs as needed. `state` is for a function that makes rows."""
        return [self._next(state) for _ in range(n)]

    def _next(self, state: TrainerState) -> Prompt:
        for _ in range(MAX_DROPPED):
            prompt = self._prompt_at(self.position, state)
            self.position += 1
            if prompt is not None:
                return prompt
        raise InputError(f"data.train: {MAX_DROPPED:,} prompts in a row were too long. Raise data.max_prompt_tokens.")


class Order:
    """Visits each of `size` rows once in every epoch."""

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = -1
        self._indices = np.arange(size)

    def index(self, position: int) -> int:
        """The row that follows `position` others."""
        epoch, offset = divmod(position, len(self._indices))
        if self._shuffle and epoch != self._epoch:
            # NumPy keeps RandomState's numbers the same from release to release; it does not promise that of Generator.
            self._indices = np.random.RandomState([*divmod(self._seed, 2**32), epoch]).permutation(len(self._indices))
            self._epoch = epoch
        return int(self._indices[offset])


def in_order(prompts: Sequence[Prompt], shuffle: bool, seed: int) -> PromptAt:
    """Epoch after epoch of fixed prompts."""
    order = Order(len(prompts), shuffle, seed)
    return lambda position, state: prompts[order.index(position)]


class Interleaved:
    """Takes from several sources in turn, in the proportion of their weights. Each goes through epochs of its own.

    Turn k of a source falls at the time (k + 1/2) / weight, so each source's turns are evenly spaced.
    """

    def __init__(self, sources: Sequence[PromptAt], weights: Sequence[float]) -> None:
        self._sources = sources
        self._weights = list(map(Fraction, weights))
        self._position = 0
        self._turns = self._turns_from(0)

    def __call__(self, position: int, state: TrainerState) -> Prompt | None:
        if position != self._position:
            self._turns = self._turns_from(position)
        self._position = position + 1
        _, source, turn = next(self._turns)
        return self._sources[source](turn, state)

    def _turns_from(self, start: int) -> Iterator[tuple[Fraction, int, int]]:
        """Each turn from a position on: its time, its source, and how many turns that source has had before."""
        time = max(0, start - len(self._weights)) / sum(self._weights)  # no more than `start` turns have fallen by then
        taken = [math.floor(time * weight + Fraction(1, 2)) for weight in self._weights]
        return islice(heapq.merge(*map(self._turns_of, count(), taken)), start - sum(taken), None)

    def _turns_of(self, source: int, first: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((turn + Fraction(1, 2)) / self._weights[source], source, turn) for turn in count(first))
