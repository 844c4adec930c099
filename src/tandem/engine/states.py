"""Hands out the slots for the states of recurrent layers, and keeps snapshots from which later sequences can start.

A state cannot be cut back to an earlier token, as keys and values can. So a sequence can reuse only a prefix at whose
end there is a snapshot: its group's prompt, the context of an earlier turn, or that turn's end.
"""

import hashlib
from collections.abc import Iterator

from tandem.engine.completion import Completion
from tandem.engine.pages import Page, PagePool
from tandem.kernels.segments import FIRST_SLOT, ZERO_SLOT, Segment

FEWEST_STATES = 3  # a sample's own, the snapshot that it starts from, and one that it leaves


class StateSlots:
    """Each running sample has a slot. The others hold snapshots, until their room is needed."""

    def __init__(self) -> None:
        self.pool = PagePool()
        self._own: dict[Completion, Page] = {}
        self._starts: dict[Completion, int] = {}  # the slots that new samples start from
        self._in_this_pass: list[Page] = []  # snapshots that it reads or writes
        self._lengths: set[int] = set()  # of the prefixes that have had a snapshot

    def begin_pass(self) -> None:
        """Let the snapshots of the last pass be overwritten."""
        while self._in_this_pass:
            self.pool.release(self._in_this_pass.pop())

    def cached_lengths(self, completion: Completion) -> Iterator[int]:
        """Yield the lengths at which a sample could start, the longest first and 0 last."""
        for length in sorted(self._lengths, reverse=True):
            if length < len(completion.tokens) and _prefix(completion, length) in self.pool:
                yield length
        yield 0

    def start(self, completion: Completion, length: int) -> bool:
        """Give a slot to a sample that starts at one of its `cached_lengths`, unless too few are free."""
        snapshot = self.pool.share(_prefix(completion, length))
        self._in_this_pass += [snapshot] if snapshot else []
        if self.pool.available < 1 + (length < completion.shared_length):  # its siblings need the prompt's snapshot
            return False
        self._own[completion] = self.pool.take()
        self._starts[completion] = _slot(snapshot) if snapshot else ZERO_SLOT
        return True

    def segments(self, completion: Completion, start: int, stop: int) -> Iterator[Segment]:
        """Cut a sample's next tokens where they leave snapshots. These segments count positions in its sequence."""
        own = _slot(self._own[completion])
        source = self._starts.pop(completion, own)
        for end in (completion.shared_length, len(completion.request.context) - 1):
            if start < end < stop and self.pool.available:
                snapshot = self.pool.take()
                self._in_this_pass.append(snapshot)
                self._remember(completion, end, snapshot)
                yield Segment(start, end, source, _slot(snapshot))
                start, source = end, _slot(snapshot)
        yield Segment(start, stop, source, own)

    def release(self, completion: Completion, length: int | None) -> None:
        """Take a sample's slot back. If it holds the state after `length` tokens, it becomes their snapshot."""
        own = self._own.pop(completion)
        if length:
            self._remember(completion, length, own)
        self.pool.release(own)

    def _remember(self, completion: Completion, length: int, snapshot: Page) -> None:
        self._lengths.add(length)
        self.pool.remember(_prefix(completion, length), snapshot)


def _prefix(completion: Completion, length: int) -> bytes:
    return hashlib.blake2b(completion.whole.key(stop=length), digest_size=16).digest()


def _slot(entry: Page) -> int:
    return FIRST_SLOT + entry.number
