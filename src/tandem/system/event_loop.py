"""Runs coroutines for ordinary code, also in a notebook, whose own event loop is already running."""

import asyncio
import os
import threading
from collections.abc import Collection, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from tandem.errors import TandemError

Result = TypeVar("Result")

PARTING_SECONDS = 10.0  # for cancelled tasks to clean up


class EventLoopThread:
    """An event loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine, from any thread. Cancelling the future cancels it."""
        with self._lock:
            if self._closed:
                work.close()
                raise TandemError("The run is ending, so no more work can start.")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self, last: Coroutine[Any, Any, Any] | None = None) -> None:
        """Cancel what is running, then run `last`, and end the thread. A task that does not end is left behind."""
        with self._lock:
            was_closed = self._closed
            self._closed = True
        if was_closed:
            if last is not None:
                last.close()
            return
        try:
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(_wind_down(last), self._loop).result(PARTING_SECONDS)
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1.0)

    def _run(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task's own, which whoever awaits it gets as well
                self._loop.run_forever()
                break
        self._loop.close()


_shared: dict[int, EventLoopThread] = {}  # by process, because a fork has none of its parent's threads


def shared_loop() -> EventLoopThread:
    """Return the event loop on which all the user's async code runs: rewards, tools, agents and environments.

    It lasts as long as the process, because a client binds to the first loop that it is used on.
    """
    if os.getpid() not in _shared:
        _shared.setdefault(os.getpid(), EventLoopThread("tandem-user-code"))
    return _shared[os.getpid()]


async def gather(works: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run coroutines at once, and return their results in order. If one fails, the others are cancelled first."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _wind_down(last: Coroutine[Any, Any, Any] | None) -> None:
    await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
    if last is not None:
        await last


async def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        if not task.cancelling():  # a second time would interrupt its clean-up
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
