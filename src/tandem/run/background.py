"""Writes one checkpoint on a thread of its own, while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start_in_background(write: Callable[[], None]) -> Future[None]:
    """Start a write on a daemon thread. If the process exits first, the write is cut short as by a kill."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            write()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, name="tandem-checkpoint", daemon=True).start()
    return outcome
