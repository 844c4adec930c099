"""The built-in engine: `add` a request at any time, and `step` until its samples come back."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from tandem.config.generator import GeneratorConfig
from tandem.engine.completion import Completion, Stops, advance
from tandem.engine.decoder import Decoder, decoder_for
from tandem.engine.pages import PagePool
from tandem.engine.scheduler import Scheduler
from tandem.engine.states import FEWEST_STATES
from tandem.kernels import PAGE_SIZE
from tandem.kernels.segments import FIRST_SLOT
from tandem.model.packing import pages_for
from tandem.model.policy import Policy
from tandem.system import status
from tandem.types import EngineCounts, Request, Turn

logger = logging.getLogger(__name__)

Ticket = int  # names a request from `add` until `step` returns its samples
Finished = list[tuple[Ticket, list[Turn]]]


class Steppable(Protocol):
    """An `Engine`, or rank 0's stand-in for the engines on several ranks."""

    stops: Stops

    def add(self, request: Request) -> Ticket: ...

    def cancel(self, ticket: Ticket) -> None: ...

    def step(self) -> Finished: ...

    def clear(self, spare_bytes: float = 0) -> None: ...

    def take_counts(self) -> EngineCounts: ...


class Engine:
    """Generates with continuous batching and a paged KV cache. It reads the policy's weights in place."""

    def __init__(self, policy: Policy, stops: Stops, config: GeneratorConfig, decoder: Decoder | None = None) -> None:
        self.policy = policy
        self.stops = stops
        self.config = config
        self.decoder = decoder or decoder_for(policy)
        self.scheduler = self._new_scheduler()
        self.budget: float | None = None  # in bytes; measured at the first step after a `clear`
        self._requests: dict[Ticket, list[Completion]] = {}
        self._tickets = itertools.count()
        self._most_pages = 0  # what the requests since the last `clear` would take if no sample ended early
        self._most_states = 0
        self._counts = EngineCounts()
        self._warned_of_budget = False

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._requests)

    def add(self, request: Request) -> Ticket:
        """Queue a request."""
        ticket = next(self._tickets)
        self._requests[ticket] = [Completion(request, index) for index in range(request.samples)]
        self._enqueue(self._requests[ticket])
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Drop a request, whether it has started or not."""
        for completion in self._requests.pop(ticket, []):
            completion.finish_reason = "length"

    def step(self) -> Finished:
        """Run one forward pass, or one burst of them on a GPU. Returns the requests that it has finished."""
        try:
            self._run_pass()
        except BaseException:
            self.clear()  # the pages are on record as holding tokens that were never computed
            raise
        done = [ticket for ticket, group in self._requests.items() if all(each.finish_reason for each in group)]
        return [(ticket, [each.to_turn() for each in self._requests.pop(ticket)]) for ticket in done]

    def clear(self, spare_bytes: float = 0) -> None:
        """Drop every request, and all that was made from the present weights. Call it before they change.

        On a GPU the emptied cache and the graphs stay for the next requests, if they fit in `spare_bytes`.
        """
        self._requests.clear()
        self.decoder.clear(spare_bytes)
        self.scheduler = self._new_scheduler()
        self.budget = None
        self._most_pages = self._most_states = 0

    def take_counts(self) -> EngineCounts:
        """The passes and preemptions since the last call."""
        counts = self._counts
        self._counts = EngineCounts()
        return counts

    def _new_scheduler(self) -> Scheduler:
        sizes = self.config.max_batch_size, self.decoder.LOOKAHEAD, self.decoder.slots
        return Scheduler(*sizes, recurrent=self.policy.is_recurrent)

    def _enqueue(self, siblings: list[Completion]) -> None:
        self.scheduler.add(siblings)
        self._most_states += len(siblings) + 1  # and one for the snapshot of their context
        for completion in siblings:
            # Only the first needs pages for the whole prompt.
            shared_pages = max(0, pages_for(completion.shared_length) - 1) if completion is not siblings[0] else 0
            self._most_pages += pages_for(len(completion.tokens) + completion.tokens_left) - shared_pages

    def _run_pass(self) -> None:
        if self.decoder.unread and not self._keeps_its_samples():
            with self._recording(list(self.scheduler.running)):
                self.decoder.catch_up(self.stops)
        self._size_cache()
        preempted = self.scheduler.preemptions
        packed, decoding = self.scheduler.schedule()
        if packed:
            with self._recording(decoding):
                passes = self.decoder.run(packed, decoding, self.stops)
            self._counts += EngineCounts(passes, self.scheduler.preemptions - preempted)
        elif self.scheduler.waiting:
            self._exceed_budget(self.scheduler.waiting[0])

    def _keeps_its_samples(self) -> bool:
        """Whether the next pass can neither start a sample nor preempt one, so that it need not know their tokens."""
        scheduler = self.scheduler
        missing = sum(scheduler.pages_needed(each) - len(table.pages) for each, table in scheduler.running.items())
        return not scheduler.waiting and missing <= scheduler.pool.available

    @contextmanager
    def _recording(self, completions: list[Completion]) -> Iterator[None]:
        """Tell the scheduler and the display of the tokens that these samples get in the block."""
        tokens_left = sum(completion.tokens_left for completion in completions)
        yield
        self._count_tokens(tokens_left - sum(completion.tokens_left for completion in completions))
        self.scheduler.record(completions)

    def _count_tokens(self, sampled: int) -> None:
        """For the display. The engines of other ranks are taken to do as much."""
        status.count_tokens("generating", sampled * self.policy.mesh.dp_size)

    def _size_cache(self) -> None:
        """Make the cache as large as the requests could need, up to its budget."""
        if self.budget is None:
            self.budget = self.decoder.budget(self.config)
        room = self.budget
        if self.scheduler.states and self._most_states:
            room = self._size_states(self.scheduler.states.pool, self.budget)
        if pages := _grown(self.scheduler.pool.size, self._most_pages, self.decoder.pages_in(room)):
            self._grow_cache(pages)

    def _size_states(self, pool: PagePool, budget: float) -> float:
        """Divide the budget between states and pages as the requests would use them. Returns the pages' bytes."""
        state, page = self.decoder.state_bytes, self.decoder.row_bytes * PAGE_SIZE
        share = self._most_states * state / (self._most_states * state + self._most_pages * page)
        limit = int(min(share * budget, budget - self.scheduler.pool.size * page) / state) - FIRST_SLOT
        if states := _grown(pool.size, max(FEWEST_STATES, self._most_states), max(FEWEST_STATES, limit)):
            self.decoder.grow_states(states, keep=pool.touched)
            pool.size = states
        return min((1 - share) * budget, budget - (FIRST_SLOT + pool.size) * state) if page else budget

    def _exceed_budget(self, completion: Completion) -> None:
        longest = pages_for(len(completion.tokens) + completion.tokens_left)
        self._grow_cache(min(longest, 2 * self.scheduler.pages_needed(completion)))
        if not self._warned_of_budget:
            self._warned_of_budget = True
            logger.warning(
                "One sample needs more KV cache than the whole budget, so it gets what it needs and runs alone. "
                "Raise generator.cache_gb to go faster."
            )

    def _grow_cache(self, pages: int) -> None:
        self.decoder.grow_pages(pages, keep=self.scheduler.pool.touched)
        self.scheduler.pool.size = pages


class UnpackedEngine(Engine):
    """For a model that must use its own cache. It runs one group at a time, so that cache never meets padding."""

    def __init__(self, policy: Policy, stops: Stops, config: GeneratorConfig) -> None:
        super().__init__(policy, stops, config, Decoder(policy))
        self._groups: deque[tuple[list[Completion], dict[str, Any]]] = deque()  # each with the model's cache

    def clear(self, spare_bytes: float = 0) -> None:
        super().clear(spare_bytes)
        self._groups.clear()

    def _enqueue(self, siblings: list[Completion]) -> None:
        size = self.config.max_batch_size
        self._groups.extend((siblings[start : start + size], {}) for start in range(0, len(siblings), size))

    def _run_pass(self) -> None:
        if not self._groups:
            return
        siblings, cache = self._groups[0]
        if rows := [row for row, completion in enumerate(siblings) if not completion.finish_reason]:
            ids = torch.tensor([completion.tokens[-1:] if cache else completion.tokens for completion in siblings])
            logits = self.policy.decode_unpacked(ids, cache)
            advance([siblings[row] for row in rows], logits[rows], self.policy.backend, self.stops)
            self._counts += EngineCounts(passes=1)
            self._count_tokens(len(rows))
        if all(completion.finish_reason for completion in siblings):
            self._groups.popleft()


def engine_for(policy: Policy, stops: Stops, config: GeneratorConfig) -> Engine:
    """The engine that can run this policy."""
    return Engine(policy, stops, config) if policy.backend.packed else UnpackedEngine(policy, stops, config)


def _grown(size: int, wanted: int, limit: int) -> int | None:
    """Return the next size of a part of the cache, which at least doubles if it may. None if it need not grow."""
    return min(max(wanted, 2 * size), limit) if size < min(wanted, limit) else None
