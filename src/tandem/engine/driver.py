"""Puts an engine behind `async generate`: coroutines ask on an event loop, and one other thread runs the model."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tandem.engine.engine import Steppable, Ticket
from tandem.kernels import graphs
from tandem.system.event_loop import EventLoopThread
from tandem.types import EngineCounts, Metrics, Request, Turn

Result = TypeVar("Result")
Task = Callable[[], None]


class Driver:
    """Steps an engine on the thread that calls `run_until`, for the coroutines that await `generate`."""

    def __init__(self, engine: Steppable) -> None:
        self.engine = engine
        self._pending: dict[Ticket, Future[list[Turn]]] = {}
        self._inbox: queue.SimpleQueue[list[Task]] = queue.SimpleQueue()
        self._outboxes: dict[asyncio.AbstractEventLoop, list[Task]] = {}
        self._counts = EngineCounts()
        self._counts_lock = threading.Lock()

    async def generate(self, request: Request, admit: Callable[[], None] = lambda: None) -> list[Turn]:
        """The samples of a request. `admit` runs on the engine's thread just before it is added, and may refuse it."""
        result: Future[list[Turn]] = Future()

        def add() -> None:
            try:
                admit()
                self._pending[self.engine.add(request)] = result
            except Exception as refusal:
                _settle(result, refusal)

        self._post(add)
        return await asyncio.wrap_future(result)

    async def between_passes(self, function: Callable[[], None], expected: type[Exception]) -> None:
        """Call a function on the engine's thread. An `expected` error is raised here, and any other one there."""
        result: Future[None] = Future()

        def call() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    function()
                    result.set_result(None)
                except expected as error:
                    result.set_exception(error)

        self._post(call)
        await asyncio.wrap_future(result)

    def run_until(self, done: Future[Any]) -> None:
        """Step the engine while it has requests, and wait while it has none."""
        done.add_done_callback(lambda _: self._inbox.put([]))
        while not done.done():
            if not self._pending or not self._inbox.empty():
                for task in self._inbox.get():
                    task()
                continue
            for ticket in [ticket for ticket, result in self._pending.items() if result.cancelled()]:
                self.engine.cancel(ticket)
                del self._pending[ticket]
            finished = self.engine.step()
            with self._counts_lock:
                self._counts += self.engine.take_counts()
            for ticket, samples in finished:
                _settle(self._pending.pop(ticket), samples)

    def take_counts(self) -> EngineCounts:
        """On any thread: the engine's passes and preemptions since the last call."""
        with self._counts_lock:
            counts = self._counts
            self._counts = EngineCounts()
        return counts

    def reset(self, error: Exception, spare_bytes: float = 0) -> None:
        """On the engine's thread: fail every request that is under way, and `clear` the engine."""
        while self._pending:
            _settle(self._pending.popitem()[1], error)
        self.engine.clear(spare_bytes)

    def _post(self, task: Task) -> None:
        """Requests of one turn of the event loop arrive together, so that the passes do not depend on a race."""
        loop = asyncio.get_running_loop()
        if loop not in self._outboxes:
            self._outboxes[loop] = []
            loop.call_soon(lambda: self._inbox.put(self._outboxes.pop(loop)))
        self._outboxes[loop].append(task)


class LocalGenerator:
    """The `Generator` that runs the built-in engine on the trainer's own devices, from the trainer's own weights."""

    overlaps = False
    has_spare_server = False

    def __init__(self, engine: Steppable) -> None:
        self.driver = Driver(engine)
        self.stop_ids = engine.stops.token_ids
        self.version = 0
        self._first_version: int | None = None
        self._loop = EventLoopThread("episodes")

    def publish(self, version: int) -> Metrics:
        if self._first_version is None:
            self._first_version = version
        self.version = version
        self.sleep()
        return {}

    async def generate(self, request: Request) -> list[Turn]:
        samples = await self.driver.generate(request)
        for sample in samples:
            sample.weight_version = self.version
        return samples

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        done = self._loop.submit(work)
        try:
            self.driver.run_until(done)
            return done.result()
        finally:
            done.cancel()

    def take_counts(self) -> EngineCounts | None:
        return self.driver.take_counts()

    def sleep(self) -> None:
        has_seen_an_update = self._first_version not in (None, self.version)  # and so how much memory one needs
        spare_bytes = graphs.spare_bytes() if has_seen_an_update else 0
        self.driver.reset(RuntimeError("The weights changed during a request."), spare_bytes)

    def close(self) -> None:
        self._loop.close()


def _settle(result: Future[Any], outcome: Any) -> None:
    if not result.set_running_or_notify_cancel():
        return
    if isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)
