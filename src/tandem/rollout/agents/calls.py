"""Calls the user's functions, sync or async, so that a slow one holds up only its own episode."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

Call = Callable[..., Awaitable[Any]]  # takes a function and its arguments, as a `Caller` does


class PlayAgain(Exception):
    """Something other than the model has spoilt an episode, which is therefore played again from its start."""


class CallTimeout(Exception):
    """A tool or an environment has not answered in time."""


class MainThread:
    """Hands calls to the thread that waits for the episodes. TRL's tools may rely on that one, as for signals."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: list[Callable[[], None]] = []
        self._wakeup: Future[None] | None = None  # None while no thread serves

    def offer(self, call: Callable[[], None]) -> bool:
        """Queue a call, and return True, if a thread is serving."""
        with self._lock:
            if self._wakeup is not None:
                self._calls.append(call)
                if not self._wakeup.done() and self._wakeup.set_running_or_notify_cancel():
                    self._wakeup.set_result(None)
            return self._wakeup is not None

    def serve(self, start: Callable[[], Future[Any]], wait: Callable[[Future[None]], object]) -> Any:
        """Start some work, make its calls one at a time, and return its result. `wait` blocks on a future."""
        self._wakeup = wakeup = Future[None]()
        work = start()
        work.add_done_callback(lambda _: self.offer(lambda: None))
        try:
            while not work.done():
                wait(wakeup)
                with self._lock:
                    self._wakeup = wakeup = Future[None]()
                while self._calls:
                    self._calls.pop(0)()
            return work.result()
        finally:
            with self._lock:
                self._wakeup = None
            work.cancel()
            while self._calls:  # after Ctrl-C: those that are not cancelled make or close an environment
                threading.Thread(target=self._calls.pop(0), name="tool", daemon=True).start()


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
