"""Writes one checkpoint on a thread of its own, while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


class BackgroundWrite:
    """Runs a write on a daemon thread. If the process exits first, the write is cut short as by a kill."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._outcome: Future[None] = Future()
        threading.Thread(target=self._run, args=(write,), name="tandem-checkpoint", daemon=True).start()

    def has_ended(self, within: float | None) -> bool:
        """Wait up to `within` seconds, or without limit for None, and return whether the write has ended."""
        return bool(wait([self._outcome], within).done)

    def raise_if_failed(self) -> None:
        """Raise the write's error, if it had one."""
        self._outcome.result()

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)
