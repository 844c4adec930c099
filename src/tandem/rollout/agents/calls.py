"""Calls the user's functions, sync or async, so that a slow one holds up only its own episode."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tandem.rollout.agents.main_thread import MainThread


class CallTimeout(Exception):
    """A tool or an environment has not answered in time."""


class Caller:
    """Makes one episode's calls. The sync ones all run on one thread, as objects such as SQLite's demand."""

    def __init__(self, timeout: float | None, main_thread: MainThread | None = None) -> None:
        """With `main_thread`, they run there, and not on a thread of the episode's own."""
        self.timeout = timeout
        self._main_thread = main_thread
        self._calls: queue.SimpleQueue[Callable[[], None] | None] | None = None

    async def __call__(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """The function's result. Raises what it raises, or `CallTimeout`."""
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                if inspect.iscoroutinefunction(function):
                    return await function(*arguments, **keywords)
                result = await asyncio.wrap_future(self._on_thread(lambda: function(*arguments, **keywords)))
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if not deadline.expired():
                raise
            self.close()  # a thread cannot be stopped, so it is left behind
            raise CallTimeout(f"No result came within {self.timeout:g} seconds.") from None
        except asyncio.CancelledError:
            self.close()  # so that closing the environment does not wait for this call
            raise
        except SystemExit as error:
            raise RuntimeError(f"It called exit({error.code!r}).") from None

    def close(self) -> None:
        """Let the thread end once its present call has. A later call gets a new one."""
        if self._calls:
            self._calls.put(None)
            self._calls = None

    def _on_thread(self, function: Callable[[], Any]) -> Future[Any]:
        result: Future[Any] = Future()

        def call() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except (SystemExit, StopIteration) as error:  # an event loop cannot pass these on
                    result.set_exception(RuntimeError(f"It raised {error!r}."))
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                        result.set_exception(RuntimeError("It was interrupted."))
                        raise
                    result.set_exception(error)

        if self._main_thread and self._main_thread.offer(call):
            return result
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._calls,), name="tool", daemon=True).start()
        self._calls.put(call)
        return result


def _work(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
