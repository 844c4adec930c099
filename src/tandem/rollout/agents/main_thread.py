"""Runs tools on the script's own thread, where they would fail or disturb each other on threads of their own."""

import functools
import inspect
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from types import CodeType
from typing import Any

# Signal handlers can be set only on the main thread, and all threads share one standard output.
TELLING_NAMES = ("SIGALRM", "redirect_stdout", "math_verify")
TELLING_MODULES = ("math_verify", "timeout_decorator", "sqlite3")  # of functions with alarms, and open connections
LIBRARY_PATHS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class MainThread:
    """Hands calls from the episodes' event loop to the thread that waits for the episodes."""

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


def what_needs_the_main_thread(code: Iterable[Any]) -> str | None:
    """Look through these functions and classes, and the user's code that they name, for something tied to a thread."""
    waiting = list(code)
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or inspect.ismodule(value):
            continue
        seen[id(value)] = value
        module = str(getattr(value if inspect.isfunction(value) else type(value), "__module__", "")).partition(".")[0]
        if module in TELLING_MODULES:
            return module
        if inspect.isfunction(value) and not value.__code__.co_filename.startswith(LIBRARY_PATHS):
            names = set(_names_in(value.__code__))
            if telling := names.intersection(TELLING_NAMES):
                return min(telling)
            waiting += _values_of(names, value)
        waiting += _parts_of(value)
    return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _values_of(names: set[str], function: Any) -> list[Any]:
    """The globals that a function names, also as attributes of a module, and what it closes over."""
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            found.append(cell.cell_contents)
    modules = [vars(module) for module in found if inspect.ismodule(module)]
    return found + [members[name] for members in modules for name in names if name in members]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value) or isinstance(value, staticmethod | classmethod):
        return [getattr(value, "__wrapped__", None)]
    kind = value if isinstance(value, type) else type(value)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if kind.__module__ == "builtins" or file.startswith(LIBRARY_PATHS):
        return []
    return [*getattr(value, "__dict__", {}).values(), *(kind.__bases__ if value is kind else [kind])]
