"""Decides, from what the ranks say of their progress, that a run hangs and which rank is the cause."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tandem.ranks.progress import Progress

MOST_NAMED = 4


class HangDetector:
    """Is shown the ranks at intervals. It adds those up and reads no clock, so a suspended run does not hang."""

    def __init__(self, name_of: Callable[[int], str]) -> None:
        self._name_of = name_of
        self._last: dict[int, Progress] = {}
        self._silent: dict[int, float] = {}  # seconds, by rank
        self._stalled = 0.0

    def observe(self, ranks: Mapping[int, "Progress | None"], interval: float, limit: float) -> str | None:
        """Take one look, with None for a rank that has not answered. Describes the hang once it has lasted `limit`."""
        answers = {rank: progress for rank, progress in ranks.items() if progress}
        self._silent = {rank: self._silent.get(rank, 0) + interval for rank in ranks if rank not in answers}
        is_waiting = answers[0].place is not None
        self._stalled = self._stalled + interval if is_waiting and not self._has_moved(answers) else 0
        self._last |= answers
        if max(self._stalled, *self._silent.values(), 0) < limit:
            return None
        longest = max(self._silent.values(), default=0)
        if longest >= limit / 2:
            frozen = [
                f"{self._name_of(rank)} is frozen" for rank, seconds in self._silent.items() if seconds == longest
            ]
            return f"{_first_few(frozen)}, and has not answered for {longest:.0f} s."
        return self._describe_stall()

    def _has_moved(self, answers: Mapping[int, "Progress"]) -> bool:
        """Work between two collectives may take any time, as long as no rank has had to wait for it."""
        nobody_waits = len({progress.collectives for progress in (*self._last.values(), *answers.values())}) == 1
        for rank, now in answers.items():
            before = self._last.get(rank)
            if before is None or (now.collectives, now.file_mib) != (before.collectives, before.file_mib):
                return True
            if nobody_waits and now.place != before.place:
                return True
        return False

    def _describe_stall(self) -> str:
        fewest = min(progress.collectives for progress in self._last.values())
        behind = [rank for rank, progress in self._last.items() if progress.collectives == fewest]
        if len(behind) < len(self._last):
            hanging = [f"{self._name_of(rank)} hangs at {self._last[rank].place}" for rank in behind]
            return f"{_first_few(hanging)}. The others have waited {self._stalled:.0f} s."
        places = Counter(progress.place for progress in self._last.values())
        rarest = sorted(self._last, key=lambda rank: places[self._last[rank].place])
        where = [f"{self._name_of(rank)} is at {self._last[rank].place}" for rank in rarest]
        return (
            f"No rank has moved for {self._stalled:.0f} s, and none is behind the others, as when the network or a "
            f"GPU has failed. {_first_few(where)}."
        )


def _first_few(clauses: list[str]) -> str:
    more = len(clauses) - MOST_NAMED
    return "; ".join(clauses[:MOST_NAMED]) + (f" (and {more} more)" if more > 0 else "")
