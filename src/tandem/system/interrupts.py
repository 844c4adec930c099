"""Turns Ctrl-C and SIGTERM into an exception that arrives only where the run can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Raised for Ctrl-C or SIGTERM. Its message is the signal's name."""


@dataclass
class _Watch:
    """The signal that has arrived, and whether it may be raised yet."""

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


def _restore_defaults() -> None:
    """A process that a reward forks must die when the reward terminates it."""
    for number in SIGNALS:
        if signal.getsignal(number) == _watch.receive:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_defaults)


def raise_if_received() -> None:
    """Raise `Interrupted` if a signal has come, even a second time: a user's bare `except:` may have swallowed it."""
    _watch.raised = False
    _watch.raise_if_due()


@contextmanager
def caught() -> Iterator[None]:
    """Turn the first signal in the block into `Interrupted`. A second Ctrl-C does not wait for anything."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, _watch.receive) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _watch.received = None
        _watch.raised = False


@contextmanager
def deferred() -> Iterator[None]:
    """Hold signals back until the end of the block, for work that must not be left half done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _watch.deferrals += 1
    try:
        yield
    finally:
        _watch.deferrals -= 1
    _watch.raise_if_due()
