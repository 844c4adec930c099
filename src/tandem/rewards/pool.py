"""Runs calls of one function in worker processes, each call under a deadline."""

import os
import random
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from tandem.rewards.outcome import Outcome
from tandem.rewards.signature import Signature
from tandem.rewards.worker import Worker

MOST_WORKERS = 8
HOPELESS = 16  # when this many calls time out before any answers, the function is down and the rest are not tried


class Pool:
    """One worker, joined by others only while calls are stuck, so that their deadlines overlap. Thread-safe."""

    def __init__(self, target: str) -> None:
        self.target = target
        self._idle: list[Worker] = []
        self._lock = threading.Lock()

    def signature(self) -> Signature:
        """Load the function. Raises InputError if that fails."""
        worker = self._take()
        self._put_back(worker)
        return worker.signature

    def map(self, calls: list[dict[str, Any]], timeout: float, count: int = 1) -> list[Outcome | None]:
        """The outcome of each call, which scores `count` completions; None where it timed out."""
        outcomes: list[Outcome | None] = [None] * len(calls)
        # Neighbours tend to hang together, and a run of them must not pass for a function that is down.
        waiting = random.Random(0).sample(range(len(calls)), len(calls))
        busy: dict[Worker, int] = {}
        patience = min(1.0, timeout / MOST_WORKERS)
        timeouts = 0

        def employ(worker: Worker) -> None:
            busy[worker] = index = waiting.pop()
            worker.send(calls[index], count, timeout)

        try:
            while busy or waiting:
                all_stuck = all(time.monotonic() - worker.started > patience for worker in busy)
                if waiting and all_stuck and len(busy) < MOST_WORKERS:
                    employ(self._take())
                wait([worker.replies for worker in busy], patience)
                for worker in list(busy):
                    if outcome := worker.receive():
                        outcomes[busy.pop(worker)] = outcome
                        if waiting and worker.is_open:
                            employ(worker)
                        else:
                            self._put_back(worker)
                    elif time.monotonic() > worker.deadline:
                        worker.close()
                        del busy[worker]
                        timeouts += 1
                if timeouts >= HOPELESS and not any(outcomes):
                    break
        finally:
            for worker in busy:
                worker.close()
        return outcomes

    def close(self) -> None:
        """End the idle worker. A later call starts a new one."""
        if worker := self._take_idle():
            worker.close()

    def _take(self) -> Worker:
        return self._take_idle() or Worker(self.target)

    def _take_idle(self) -> Worker | None:
        with self._lock:
            worker = self._idle.pop() if self._idle else None
        return worker if worker and worker.owner == os.getpid() else None  # after a fork it is the parent's

    def _put_back(self, worker: Worker) -> None:
        with self._lock:
            if worker.is_open and not self._idle:
                return self._idle.append(worker)
        return worker.close()
