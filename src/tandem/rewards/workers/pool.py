"""Runs calls of one function in worker processes, each call under a deadline."""

import logging
import os
import threading
import time
from multiprocessing.connection import wait

from tandem.rewards.calls import RewardCall
from tandem.rewards.outcome import TIMED_OUT, Outcome
from tandem.rewards.signature import Signature
from tandem.rewards.workers.worker import RewardWorker

MOST_WORKERS = 8

logger = logging.getLogger(__name__)


class RewardPool:
    """The workers of one function. It keeps one, and starts more while calls are stuck, so their deadlines overlap.

    Any thread may use it.
    """

    def __init__(self, target: str) -> None:
        """`target` is `file.py:name` or `module:name`. No process starts until one is needed."""
        self.target = target
        self._idle: list[RewardWorker] = []
        self._lock = threading.Lock()

    def signature(self) -> Signature:
        """Load the function and return its signature. Raises InputError if that fails."""
        worker = self._take()
        self._put_back(worker)
        return worker.signature

    def map(self, calls: list[RewardCall], timeout: float) -> list[Outcome]:
        """Return the outcome of each call."""
        outcomes = [Outcome(missing=TIMED_OUT) for _ in calls]
        waiting = list(reversed(range(len(calls))))
        busy: dict[RewardWorker, int] = {}
        sent_again: set[int] = set()
        patience = min(1.0, timeout / MOST_WORKERS)

        def start_next_call(worker: RewardWorker) -> None:
            busy[worker] = waiting.pop()
            worker.send(calls[busy[worker]], timeout)

        try:
            while busy or waiting:
                all_stuck = all(time.monotonic() - worker.started > patience for worker in busy)
                if waiting and all_stuck and len(busy) < MOST_WORKERS:
                    start_next_call(self._take())
                wait([worker.replies for worker in busy], patience)
                for worker, index in list(busy.items()):
                    outcome = worker.receive()
                    if outcome is None:
                        if time.monotonic() <= worker.deadline:
                            continue
                        worker.close()
                    del busy[worker]
                    if not worker.has_accepted and index not in sent_again:
                        self._warn_of_lost_worker()
                        sent_again.add(index)
                        waiting.append(index)
                        continue
                    outcomes[index] = outcome or outcomes[index]
                    if waiting and worker.is_open:
                        start_next_call(worker)
                    else:
                        self._put_back(worker)
        finally:
            for worker in busy:
                worker.close()
        return outcomes

    def close(self) -> None:
        """End the idle worker. A later call starts a new one."""
        if worker := self._take_idle():
            worker.close()

    def _warn_of_lost_worker(self) -> None:
        logger.warning(
            "The worker process of %s died or froze between two calls. A new one takes over, without any state that "
            "the function held.",
            self.target,
        )

    def _take(self) -> RewardWorker:
        return self._take_idle() or RewardWorker(self.target)

    def _take_idle(self) -> RewardWorker | None:
        with self._lock:
            worker = self._idle.pop() if self._idle else None
        return worker if worker and worker.owner == os.getpid() else None  # after a fork it is the parent's

    def _put_back(self, worker: RewardWorker) -> None:
        with self._lock:
            if worker.is_open and not self._idle:
                self._idle.append(worker)
                return
        worker.close()
