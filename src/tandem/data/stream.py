"""The order in which a run visits its prompts."""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice

import numpy as np

from tandem.types import Prompt, keyed_seed


class PromptStream:
    """Epoch after epoch of prompts. What comes next depends on `seed` and `position` alone, so resuming is exact."""

    def __init__(self, prompts: Sequence[Prompt], shuffle: bool, seed: int) -> None:
        self.prompts = prompts
        self.shuffle = shuffle
        self.seed = seed
        self.position = 0  # prompts taken so far
        self._shuffled_epoch = -1
        self._order = np.arange(0)

    @property
    def epoch(self) -> float:
        """The passes over the data so far."""
        return self.position / len(self.prompts)

    def take(self, n: int) -> list[Prompt]:
        """The next `n` prompts, going on into later epochs as needed."""
        taken = [self.prompts[self._index(position)] for position in range(self.position, self.position + n)]
        self.position += n
        return taken

    def _index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.prompts))
        if not self.shuffle:
            return offset
        if epoch != self._shuffled_epoch:
            # NumPy keeps RandomState's numbers the same from release to release; it does not promise that of Generator.
            random = np.random.RandomState([*divmod(self.seed, 2**32), epoch])
            self._order = random.permutation(len(self.prompts))
            self._shuffled_epoch = epoch
        return int(self._order[offset])


class MixedStream(PromptStream):
    """Takes from the sources in turn, in the proportion of their weights. Each goes through epochs of its own."""

    def __init__(
        self, by_source: Mapping[str, Sequence[Prompt]], weights: Mapping[str, float], shuffle: bool, seed: int
    ) -> None:
        super().__init__((), shuffle, seed)
        self._streams = [PromptStream(prompts, shuffle, keyed_seed(seed, name)) for name, prompts in by_source.items()]
        self._weights = [Fraction(weights[name]) for name in by_source]

    @property
    def epoch(self) -> float:
        """The prompts taken so far, over those of all sources together."""
        return self.position / sum(len(stream.prompts) for stream in self._streams)

    def take(self, n: int) -> list[Prompt]:
        taken = []
        for source, count in islice(turns(self._weights, self.position), n):
            self._streams[source].position = count
            taken += self._streams[source].take(1)
        self.position += n
        return taken


def turns(weights: Sequence[Fraction], start: int) -> Iterator[tuple[int, int]]:
    """From a position on, yield whose turn it is, and how many turns that source has had before.

    Turn k of a source falls at the time (k + 1/2) / weight, so each source's turns are evenly spaced.
    """
    time = max(0, start - len(weights)) / sum(weights)  # no more than `start` turns have fallen by then
    counts = [math.floor(time * weight + Fraction(1, 2)) for weight in weights]
    own_turns = (_turns_of(source, weight, counts[source]) for source, weight in enumerate(weights))
    for _, source, turn in islice(heapq.merge(*own_turns), start - sum(counts), None):
        yield source, turn


def _turns_of(source: int, weight: Fraction, first: int) -> Iterator[tuple[Fraction, int, int]]:
    return (((2 * turn + 1) / weight, source, turn) for turn in itertools.count(first))
