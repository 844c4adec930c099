"""Calls a reward function, sync or async, in this process."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tandem.rewards.outcome import Failure, Outcome
from tandem.rewards.signature import Signature

Keywords = dict[str, Any]


class Local:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = Signature.of(function)
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, keywords: Keywords, count: int) -> Callable[[], Outcome]:
        """Begin a call on `count` completions and return what waits for it, so that async functions overlap."""
        outcome = Outcome()
        loggers = {"log_metric": outcome.log_metric, "log_extra": outcome.log_extra}
        keywords = keywords | {name: logger for name, logger in loggers.items() if self.signature.takes(name)}
        running: Future[None] | None = None
        with _recording_errors(outcome):
            result = self.function(**keywords)
            if inspect.isawaitable(result):
                running = asyncio.run_coroutine_threadsafe(_finish(result, outcome, count), self._event_loop())
            else:
                outcome.accept(result, count)

        def wait() -> Outcome:
            if running:
                running.result()
            return outcome

        return wait

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        # On its own thread, as a notebook already runs a loop on this one; kept, as clients bind to their first loop.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=(self._loop,), name="tandem-reward", daemon=True).start()
        return self._loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # on the way out it cancels what is left and closes the loop
        loop.run_forever()


async def _finish(result: Awaitable[Any], outcome: Outcome, count: int) -> None:
    with _recording_errors(outcome):
        outcome.accept(await result, count)


@contextmanager
def _recording_errors(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        outcome.failure = Failure.of(error)
