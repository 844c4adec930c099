"""Decides, from what the ranks say they are doing, that a run hangs and which rank is the cause."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tandem.ranks.progress import Progress

MOST_NAMED = 4


class HangDetector:
    """Detects a hang from regular samples of the ranks. It reads no clock, so a suspended run does not hang."""

    def __init__(self, name_of: Callable[[int], str]) -> None:
        self._name_of = name_of
        self._last: dict[int, Progress] = {}
        self._silent = Counter[int]()  # the number of samples in a row, by rank
        self._stuck = Counter[int]()

    def observe(self, ranks: Mapping[int, "Progress | None"], interval: float, limit: float) -> str | None:
        """Take one sample, with None for a rank that has not answered. Describe a hang once it has lasted `limit`."""
        answers = {rank: progress for rank, progress in ranks.items() if progress}
        uses_files = any(now.file_mib != self._last.get(rank, now).file_mib for rank, now in answers.items())
        may_wait = uses_files or answers[0].place is None
        self._last |= answers
        self._silent = Counter({rank: self._silent[rank] + 1 for rank in ranks if rank not in answers})
        stuck = [] if may_wait else [rank for rank, now in answers.items() if now.is_stuck]
        self._stuck = Counter({rank: self._stuck[rank] + 1 for rank in stuck})
        silence, stall = (interval * max(looks.values(), default=0) for looks in (self._silent, self._stuck))
        if max(silence, stall) < limit:
            return None
        if silence >= limit / 2:
            frozen = [f"{self._name_of(rank)} is frozen" for rank, _ in self._silent.most_common()]
            return f"{_first_few(frozen)}, and has not answered for {silence:.0f} s."
        absent = [rank for rank, now in self._last.items() if not now.in_collective]
        if 0 < len(absent) < len(self._last):
            hanging = [f"{self._name_of(rank)} hangs at {self._last[rank].place}" for rank in absent]
            return f"{_first_few(hanging)}. The others have waited {stall:.0f} s."
        places = Counter(now.place for now in self._last.values())
        rarest = sorted(self._last, key=lambda rank: places[self._last[rank].place])
        where = [f"{self._name_of(rank)} is at {self._last[rank].place}" for rank in rarest]
        return f"The ranks have been stuck for {stall:.0f} s. {_first_few(where)}."


def _first_few(clauses: list[str]) -> str:
    more = len(clauses) - MOST_NAMED
    return "; ".join(clauses[:MOST_NAMED]) + (f" (and {more} more)" if more > 0 else "")
