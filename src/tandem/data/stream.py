"""The order in which a run visits its prompts."""

from collections.abc import Sequence

import numpy as np

from tandem.types import Prompt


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
