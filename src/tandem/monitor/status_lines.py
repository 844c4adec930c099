"""Prints what is happening as plain lines, for the start of a command and for a log."""

import sys
import threading
import time
from contextlib import suppress
from typing import Self

from tandem.system import status
from tandem.system.terminal import printable

FIRST_REMINDER = 5.0  # seconds; the wait doubles with each reminder, so that a long run's log gets few
LONGEST_WAIT = 300.0

live_bar = threading.Event()  # set while a terminal's bar says what is happening, in place of these lines


class StatusLines:
    """Prints each kind of activity the first time that it begins, and a reminder while one takes long."""

    def __init__(self, *, stderr: bool) -> None:
        """A command whose standard output is its result prints to `stderr`."""
        self.stderr = stderr
        self._started = time.monotonic()
        self._printed_at = self._started
        self._wait = FIRST_REMINDER
        self._announced: set[str] = set()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="status", daemon=True)

    def __enter__(self) -> Self:
        status.listeners.append(self._announce)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        status.listeners.remove(self._announce)
        self._ended.set()
        self._thread.join()

    def remind_if_due(self) -> None:
        """Print what is under way, if it has been so for a long time."""
        longest = max((activity.seconds for activity in tuple(status.activities)), default=0.0)
        if min(longest, time.monotonic() - self._printed_at) >= self._wait and (text := status.describe()):
            self._wait = min(2 * self._wait, LONGEST_WAIT)
            self._print(f"still {text}")

    def _announce(self, activity: status.Activity) -> None:
        if activity.text not in self._announced:
            self._announced.add(activity.text)
            self._print(activity.text)

    def _watch(self) -> None:
        while not self._ended.wait(FIRST_REMINDER / 5):
            self.remind_if_due()

    def _print(self, text: str) -> None:
        if live_bar.is_set():
            return
        self._printed_at = time.monotonic()
        stream = sys.stderr if self.stderr else sys.stdout
        # A closed stream must not raise here, where the start-up check would take it for a fault of the model.
        with suppress(OSError, ValueError):
            print(f"[{self._printed_at - self._started:.0f} s] {printable(text)}\n", end="", file=stream, flush=True)
