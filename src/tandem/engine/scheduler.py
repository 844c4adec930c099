"""Decides which tokens run in each step of the built-in engine, and which cache rows they get."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.engine.completion import Completion
from tandem.model.packing import Layout
from tandem.types import Request

PREFILL_TOKENS = 2048  # prompt tokens in one step, which bounds its activations


class FreeRows:
    """The unused stretches of the cache."""

    def __init__(self, rows: int) -> None:
        self.stretches = [range(rows)]

    def take(self, count: int) -> range | None:
        for index, stretch in enumerate(self.stretches):
            if len(stretch) >= count:
                self.stretches[index] = stretch[count:]
                return stretch[:count]
        return None

    def give_back(self, rows: range) -> None:
        merged: list[range] = []
        for stretch in sorted(filter(None, [*self.stretches, rows]), key=lambda stretch: stretch.start):
            touches = merged and merged[-1].stop == stretch.start
            merged.append(range(merged.pop().start, stretch.stop) if touches else stretch)
        self.stretches = merged


@dataclass
class Prefix:
    """A prompt but for its last token, stored once for its whole group.

    Each sample feeds that token itself, so one that starts late needs no logits kept for it.
    """

    ids: list[int]
    unfinished: int
    rows: range | None = None
    done: int = 0


@dataclass
class Slot:
    completion: Completion
    prefix: Prefix
    rows: range = range(0)


def rows_needed(request: Request, samples: int) -> int:
    return len(request.prompt_ids) - 1 + samples * request.sampling.max_new_tokens


class Scheduler:
    """First come, first served. A sample reserves rows for its longest outcome, so none is ever evicted."""

    def __init__(self, groups: Sequence[Sequence[Completion]], cache_rows: int, max_batch_size: int) -> None:
        self.free, self.max_batch_size = FreeRows(cache_rows), max_batch_size
        self.waiting: deque[Slot] = deque()
        self.running: list[Slot] = []
        self.add(groups)

    def add(self, groups: Sequence[Sequence[Completion]]) -> None:
        """Also between steps."""
        for group in filter(None, groups):
            prefix = Prefix(group[0].request.prompt_ids[:-1], len(group))
            self.waiting.extend(Slot(completion, prefix) for completion in group)

    def drop_finished(self) -> None:
        """For completions that were ended from outside, perhaps before they started."""
        self.running += [slot for slot in self.waiting if slot.completion.finish_reason]
        self.waiting = deque(slot for slot in self.waiting if not slot.completion.finish_reason)
        self._retire()

    def next_step(self) -> tuple[Layout, list[Completion]]:
        """The tokens to run, and the completions that get a new one from them. Empty when all are finished."""
        self._retire()
        while self.waiting and len(self.running) < self.max_batch_size and self._reserve(self.waiting[0]):
            self.running.append(self.waiting.popleft())

        layout, decoding, room = Layout(), [], PREFILL_TOKENS
        for slot in self.running:
            prefix, completion = slot.prefix, slot.completion
            assert prefix.rows is not None
            chunk = prefix.ids[prefix.done : prefix.done + room]
            layout.extend(chunk, own_start=prefix.rows.start, done=prefix.done)
            prefix.done, room = prefix.done + len(chunk), room - len(chunk)
            if prefix.done == len(prefix.ids):
                last = (completion.ids or completion.request.prompt_ids)[-1]
                layout.outputs.append(len(layout))
                layout.extend([last], own_start=slot.rows.start, done=len(completion.ids), shared=prefix.rows)
                decoding.append(completion)
        return layout, decoding

    def _reserve(self, slot: Slot) -> bool:
        # A prompt enters together with its first sample, so the next sample can always take over that one's rows.
        prompt_rows = len(slot.prefix.ids) if slot.prefix.rows is None else 0
        rows = self.free.take(prompt_rows + slot.completion.request.sampling.max_new_tokens)
        if rows is None:
            return False
        if slot.prefix.rows is None:
            slot.prefix.rows = rows[:prompt_rows]
        slot.rows = rows[prompt_rows:]
        return True

    def _retire(self) -> None:
        for slot in self.running:
            if slot.completion.finish_reason:
                self.free.give_back(slot.rows)
                slot.prefix.unfinished -= 1
                if not slot.prefix.unfinished and slot.prefix.rows:
                    self.free.give_back(slot.prefix.rows)
        self.running = [slot for slot in self.running if not slot.completion.finish_reason]
