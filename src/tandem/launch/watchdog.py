"""Notices when a rank fails or hangs, through a socket between rank 0 and each other rank, beside the process group.

A collective cannot do that: it may wait for ever, and it fails alike on every rank, which hides the first cause.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.launch.control import ControlSocket, Message
from tandem.launch.hangs import HangDetector
from tandem.ranks.failures import unpack_error
from tandem.system.child import Child, describe_exit
from tandem.system.interrupts import on_second_ctrl_c
from tandem.system.terminal import printable

logger = logging.getLogger(__name__)

WAKE = signal.SIGURG  # ignored by default, so a late one does no harm
SECONDS_TO_LEAVE = 20
SECONDS_TO_REACT = 2  # for the main thread to act on a second Ctrl-C by itself
MEMORY_ADVICE = "If memory ran out, `tandem plan` suggests a layout that fits"
HANG_ADVICE = "Run the same command again to resume. If that is only slow work, raise cluster.rank_timeout."


def heartbeat_interval(timeout: float) -> float:
    """Return the seconds between two heartbeats, where silence for `timeout` seconds is a fault."""
    return min(5.0, timeout / 10)


def reap(processes: Iterable[Child]) -> None:
    """Wait for ranks that have been dismissed, and kill any that stays."""
    for process in processes:
        process.wait(SECONDS_TO_LEAVE)
        process.close()


class RankLost(BaseException):
    """Stops rank 0's main thread when another rank is lost. Nothing catches it, since the run cannot be saved."""


class Watchdog:
    """Watches the other ranks from rank 0. When one fails, it says why, ends the rest and stops the main thread."""

    def __init__(self, timeout: float, on_failure: Callable[[TandemError], None] | None = None) -> None:
        """`timeout` is the seconds after which a rank that others wait for counts as hanging."""
        self.controls: dict[int, ControlSocket] = {}
        self.processes: dict[int, Child] = {}  # of those that rank 0 started
        self.leaving = False  # the main thread is ending the run already, and must not be interrupted
        self._patience = timeout, HANG_ADVICE
        self._on_failure = on_failure
        self._machines: dict[int, str] = {}  # of the ranks that are not on this one
        self._ready: set[int] = set()
        self._became_ready = threading.Condition()
        self._answers: dict[int, dict[str, Any]] = {}  # to the latest question about progress
        self._error: TandemError | None = None
        self._failures: list[tuple[int, Message]] = []  # each rank with its report, which is empty if it just died
        self._lock = threading.Lock()
        self._explained = threading.Event()
        self._closed = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._handler = signal.signal(WAKE, self._unwind) if self._on_main_thread else None
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(on_second_ctrl_c(self._stop_waiting))

    def add(self, rank: int, control: ControlSocket, machine: str | None = None) -> None:
        """Start to watch a rank."""
        if machine:
            self._machines[rank] = machine
        self.controls[rank] = control
        threading.Thread(target=self._listen, args=(rank, control), daemon=True).start()

    def wait_until_ready(self, size: int) -> None:
        """Wait until each of the other ranks has connected and imported PyTorch."""
        timeout = self._patience[0]
        with self._became_ready:
            if self._became_ready.wait_for(lambda: len(self._ready) == size - 1, timeout):
                return
            late = [self._name(rank) for rank in range(1, size) if rank not in self._ready]
        raise TandemError(f"{', '.join(late)} did not start within {timeout:g} s (cluster.rank_timeout).")

    def watch_for_hangs(self) -> None:
        """From now on, ask the ranks at intervals how far they have come."""
        threading.Thread(target=self._watch_progress, name="hangs", daemon=True).start()

    @contextlib.contextmanager
    def deadline(self, seconds: float, advice: str) -> Iterator[None]:
        """Within the block, treat a wait of `seconds` as a hang, and report it with this advice."""
        usual = self._patience
        self._patience = min(seconds, usual[0]), advice
        try:
            yield
        finally:
            self._patience = usual

    def error(self, wait: float = 0) -> TandemError | None:
        """Return the error of the rank that failed first, if one fails within `wait` seconds."""
        if not self._explained.wait(wait) and self._failures:
            self._explained.wait()
        return self._error

    def close(self, *, abort: bool) -> None:
        """Stop watching, and tell the ranks either to leave in good order or to abort."""
        self._closed.set()
        self._listening.close()
        if abort:
            self._abort()
        for control in list(self.controls.values()):
            if not abort:
                control.send(dismissed=True)
            if self.processes or not abort:  # otherwise they wait on it, while this process prints its error
                control.close()
        if self._on_main_thread:
            signal.signal(WAKE, self._handler or signal.SIG_DFL)

    def _name(self, rank: int) -> str:
        return f"Rank {rank} on {self._machines[rank]}" if rank in self._machines else f"Rank {rank}"

    def _listen(self, rank: int, control: ControlSocket) -> None:
        while (message := control.receive()).keys() & {"ready", "progress"}:
            if "progress" in message:
                self._answers[rank] = message["progress"]
            else:
                with self._became_ready:
                    self._ready.add(rank)
                    self._became_ready.notify_all()
        with self._lock:
            if self._closed.is_set():
                return
            self._failures.append((rank, message))
            if len(self._failures) > 1:
                return
        time.sleep(0.3)  # a rank that is killed breaks its neighbours' collectives, and their reports may come first
        self._end_with(self._explain(*min(self._failures, key=lambda failure: bool(failure[1]))))

    def _watch_progress(self) -> None:
        from tandem.ranks.progress import Progress, measure

        detector = HangDetector(self._name)
        answered = list(self.controls)
        while True:
            for rank in answered:  # and no others, or a frozen rank's socket would fill up
                self.controls[rank].send(ping=True)
            interval = heartbeat_interval(self._patience[0])
            if self._closed.wait(interval):
                return
            answers = {rank: self._answers.pop(rank, None) for rank in self.controls}
            answered = [rank for rank, answer in answers.items() if answer]
            others = {rank: Progress(**answer) if answer else None for rank, answer in answers.items()}
            limit, advice = self._patience
            if hang := detector.observe({0: measure(), **others}, interval, limit):
                self._stop(f"{hang} {advice}", log=True)
                return

    def _stop_waiting(self) -> None:
        """End the run after a second Ctrl-C, if the main thread waits for a frozen rank and cannot react itself."""
        if not self._closed.wait(SECONDS_TO_REACT):
            self._stop("A second Ctrl-C ended the wait for the other ranks. The last checkpoint stands.", log=False)

    def _stop(self, reason: str, *, log: bool) -> None:
        """End the run although no rank has failed."""
        with self._lock:
            if self._failures:
                return
            self._failures.append((0, {}))  # so that the ranks' deaths are not reported as the cause
        if log:
            logger.error(reason)
        self._end_with(TandemError(reason))

    def _end_with(self, error: TandemError) -> None:
        self._error = error
        if self._on_failure:
            self._on_failure(error)
        self._abort()
        self._explained.set()
        if self._on_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, WAKE)
        if not self._closed.wait(SECONDS_TO_LEAVE):  # it is stuck in native code, as in NCCL
            print(f"error: {printable(str(self._error))}", file=sys.stderr, flush=True)
            os._exit(1)

    def _explain(self, rank: int, report: Message) -> TandemError:
        name = self._name(rank)
        if not report:
            status = self.processes[rank].wait(5) if rank in self.processes else None
            logger.error(message := f"{name} {describe_exit(status, MEMORY_ADVICE)}.")
            return TandemError(message)
        if isinstance(mistake := unpack_error(report, after=f" ({name})" * (rank in self._machines)), InputError):
            return mistake
        logger.error(f"{name} failed:\n{report['traceback']}")
        return unpack_error(report, before=f"{name} failed: ")

    def _abort(self) -> None:
        for control in list(self.controls.values()):
            control.send(abort=True)
        for process in self.processes.values():
            process.dismiss()

    def _unwind(self, *_: object) -> None:
        if self._error and not self.leaving:
            self.leaving = True
            raise RankLost(str(self._error))
