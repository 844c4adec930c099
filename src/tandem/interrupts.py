"""Turns Ctrl-C and SIGTERM into an exception that arrives only where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Its message is the signal's name."""


@dataclass
class _Watch:
    deferrals: int = 0
    received: int | None = None
    raised: bool = False

    def receive(self, number: int, _: Any) -> None:
        insists = number == signal.SIGINT and self.received is not None  # launchers repeat SIGTERM by themselves
        self.received = self.received or number
        if insists:
            raise KeyboardInterrupt
        self.raise_if_due()

    def raise_if_due(self) -> None:
        if self.received and not self.deferrals and not self.raised:
            self.raised = True
            raise Interrupted(signal.Signals(self.received).name)


_watch = _Watch()


@contextmanager
def caught() -> Iterator[None]:
    """Inside, the first signal raises `Interrupted`. A second Ctrl-C does not wait for anything."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, _watch.receive) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _watch.received, _watch.raised = None, False


@contextmanager
def deferred() -> Iterator[None]:
    """For work that must not be left half done. A signal takes effect at its end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _watch.deferrals += 1
    try:
        yield
    finally:
        _watch.deferrals -= 1
    _watch.raise_if_due()
