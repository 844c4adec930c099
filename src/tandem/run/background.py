"""Writes one checkpoint on a thread of its own, while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


class BackgroundWrite:
    """A write that has begun. It does not keep the process alive: one that is cut short is as after a kill."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._outcome: Future[None] = Future()
        threading.Thread(target=self._run, args=(write,), name="tandem-checkpoint", daemon=True).start()

    def has_ended(self, within: float | None) -> bool:
        """Wait so many seconds for it to end, well or badly. None waits for as long as it takes."""
        return bool(wait([self._outcome], within).done)

    def raise_if_failed(self) -> None:
        """Raise the error that ended it, if any."""
        self._outcome.result()

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)
