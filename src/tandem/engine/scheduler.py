"""Decides which tokens run in each forward pass of the engine, and in which pages their keys and values lie."""

import math
from collections import deque
from collections.abc import Iterable

from tandem.engine.completion import Completion
from tandem.engine.drafting import draft
from tandem.engine.pages import Page, PagePool, PageTable
from tandem.engine.states import StateSlots
from tandem.kernels import PAGE_SIZE
from tandem.kernels.segments import Segment
from tandem.model.packing import PackedBatch, pages_for

PREFILL_TOKENS = 2048  # prompt tokens in one pass, which bounds its activations


class Scheduler:
    """Runs samples in the order of their arrival, as many at once as there are pages for.

    A sample takes pages as it grows. When none is left, the youngest sample is preempted: it gives its pages back, and
    is computed again later. Its tokens stay, and its randomness is keyed, so the result is the same.
    """

    def __init__(self, max_batch_size: int, lookahead: int = 1, slots: int = 1, *, recurrent: bool = False) -> None:
        """`lookahead` and `slots` are those of the `Decoder`. `recurrent` says whether the model has such layers."""
        self.max_batch_size = max_batch_size
        self.lookahead = lookahead
        self.slots = 1 if recurrent else slots  # no drafts then, because a wrong guess would spoil the state
        self.pool = PagePool()
        self.states = StateSlots() if recurrent else None
        self.waiting: deque[Completion] = deque()
        self.running: dict[Completion, PageTable] = {}  # the oldest first
        self.preemptions = 0
        self._crowded = False  # pages have run out, so a sample starts only if the others can still grow
        self._copied_from: list[Page] = []

    def add(self, completions: Iterable[Completion]) -> None:
        """Queue samples. They start in a later `schedule`."""
        self.waiting.extend(completions)

    def schedule(self) -> tuple[PackedBatch, list[Completion]]:
        """The tokens of the next pass, and the samples that get a new token from it.

        The packed batch is empty if there is no work, or if the first sample alone needs more pages than the pool has.
        """
        self._retire_finished()
        self._grow_or_preempt()
        self._fill_idle_slots()
        batch = _Pass(self.states)
        for completion, table in self.running.items():
            batch.add(completion, table)
        while self.waiting and batch.prefill_room and len(self.running) < self.max_batch_size:
            if self.waiting[0].finish_reason:  # cancelled
                self.waiting.popleft()
            elif not self._start_next(batch):
                break
        return batch.packed, batch.decoding

    def record(self, decoding: Iterable[Completion]) -> None:
        """After a pass: note the tokens that the decoder has cached beyond those of the packed batch."""
        for completion in decoding:
            self.running[completion].extend_to(len(completion.tokens) - 1)

    def pages_needed(self, completion: Completion) -> int:
        """The pages that a sample must have for its next pass."""
        return pages_for(self._rows_needed(completion))

    def _rows_needed(self, completion: Completion) -> int:
        return len(completion.tokens) - 1 + min(self.lookahead, completion.tokens_left)

    def _retire_finished(self) -> None:
        while self._copied_from:
            self.pool.release(self._copied_from.pop())
        if self.states:
            self.states.begin_pass()
        for completion in [completion for completion in self.running if completion.finish_reason]:
            self._release(completion)
        self._crowded &= bool(self.running)

    def _release(self, completion: Completion) -> None:
        table = self.running.pop(completion)
        table.release()
        if self.states:
            ran_on = self.lookahead > 1 and completion.finish_reason  # a burst does not stop where a sample does
            self.states.release(completion, None if ran_on else table.length)

    def _grow_or_preempt(self) -> None:
        for completion, table in list(self.running.items()):
            while completion in self.running and not table.reserve(self._rows_needed(completion)):
                youngest = next(reversed(self.running))
                self._release(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += bool(self.running)  # one that ran alone gets a larger cache instead
                self._crowded = True

    def _fill_idle_slots(self) -> None:
        """Share them out as drafts, if the pass only decodes. A draft stays within the pages that its sample has."""
        if self.waiting or any(table.length < len(each.tokens) - 1 for each, table in self.running.items()):
            return
        idle = -len(self.running) % self.slots
        for index, (completion, table) in enumerate(self.running.items()):
            share = math.ceil(idle / (len(self.running) - index))
            room = min(completion.tokens_left - 1, len(table.pages) * PAGE_SIZE - len(completion.tokens))
            if length := min(share, room):
                completion.draft = draft(completion.tokens, length)
                idle -= len(completion.draft)

    def _start_next(self, batch: "_Pass") -> bool:
        completion = self.waiting[0]
        # The last token must run, for its logits.
        for known in self.states.cached_lengths(completion) if self.states else [len(completion.tokens) - 1]:
            table = PageTable(self.pool, completion.whole)
            table.share_full_pages(known)
            has_room = table.reserve(self._rows_needed(completion), leave=len(self.running) if self._crowded else 0)
            source, count = (has_room and table.find_partial_page(known)) or (None, 0)
            self._copied_from += [source] if source else []
            if not has_room or not self.states or table.length == known:
                break
            table.release()  # the snapshot has outlived the keys and values before it
        if not has_room or (self.states and not self.states.start(completion, known)):
            table.release()
            return False
        if source:
            batch.packed.copy_rows(source.number, table.pages[table.length // PAGE_SIZE].number, count)
        self.running[self.waiting.popleft()] = table
        batch.add(completion, table)
        return True


class _Pass:
    """One forward pass while it is being laid out."""

    def __init__(self, states: StateSlots | None) -> None:
        self.states = states
        self.packed = PackedBatch()
        self.decoding: list[Completion] = []
        self.prefill_room = PREFILL_TOKENS
        self._prompt_rows: dict[bytes, range] = {}

    def add(self, completion: Completion, table: PageTable) -> None:
        """Lay out the tokens of a sample that are not cached yet, as far as there is room for them."""
        uncached = len(completion.tokens) - table.length
        decodes = uncached - 1 <= self.prefill_room
        count = uncached if decodes else self.prefill_room
        if not count:
            return
        images = completion.whole.images
        # A pass never ends inside an image, whose tokens may see each other.
        end = max([table.length + count, *(image.stop for image in images if image.start < table.length + count)])
        self.prefill_room = max(0, self.prefill_room - (end - table.length - decodes))

        # Siblings all read their prompt from the first one's pages, so that attention loads it once for them all.
        numbers = [page.number for page in table.pages]
        shared = range(0)
        if table.length >= completion.shared_length:
            if completion.shared_prompt not in self._prompt_rows:
                start = self.packed.add_pages(numbers[: pages_for(completion.shared_length)])
                self._prompt_rows[completion.shared_prompt] = range(start, start + completion.shared_length)
            shared = self._prompt_rows[completion.shared_prompt]
        first_page, skipped = divmod(len(shared), PAGE_SIZE)
        own_start = self.packed.add_pages(numbers[first_page:]) + skipped
        whole = Segment(table.length, end)
        for start, stop, source, target in self.states.segments(completion, *whole[:2]) if self.states else [whole]:
            tokens, done = completion.tokens[start:stop] + completion.draft, start - len(shared)
            self.packed.extend(
                tokens, own_start=own_start, done=done, shared=shared, source=source, target=target, images=images
            )
        table.extend_to(whole.stop)
        if decodes:
            self.packed.outputs += range(len(self.packed) - 1 - len(completion.draft), len(self.packed))
            self.decoding.append(completion)
