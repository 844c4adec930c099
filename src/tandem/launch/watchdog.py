"""Notices when a rank fails, through a socket between rank 0 and each other rank, beside the process group.

A collective cannot do that: it may wait for ever, and it fails alike on every rank, which hides the first cause.
"""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.system.interrupts import on_second_ctrl_c
from tandem.system.terminal import printable

logger = logging.getLogger(__name__)

WAKE = signal.SIGURG  # ignored by default, so a late one does no harm
SECONDS_TO_LEAVE = 20
SECONDS_TO_OBEY = 2  # for the main thread to act on a second Ctrl-C by itself
KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # a lost machine shows in 30 s


class ControlSocket:
    """One end of the socket between rank 0 and another rank. It carries JSON objects."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._reader = connection.makefile("rb")
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in KEEP_ALIVE.items():
                if hasattr(socket, option):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, **message: Any) -> None:
        """Send a message, unless the other end has gone."""
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Wait for a message. It is empty if the other end has gone."""
        try:
            return dict(json.loads(self._reader.readline(2**20)))
        except (OSError, TypeError, ValueError):
            return {}

    def close(self) -> None:
        """Close the socket, which wakes a thread that waits on it."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.connection.close()


class RankLost(BaseException):
    """Unwinds rank 0 from wherever it is. Nothing can be saved without the other ranks, so nothing catches it."""


@dataclass(frozen=True)
class RankFailure:
    """What rank 0 knows of a rank that failed."""

    rank: int
    report: dict[str, Any]  # empty for a rank that died without a word


class Watchdog:
    """Watches the other ranks from rank 0. When one fails, it says why, ends the rest and stops the main thread."""

    def __init__(self) -> None:
        self.controls: dict[int, ControlSocket] = {}
        self.processes: dict[int, subprocess.Popen[bytes]] = {}  # unless a launcher started them
        self.ready = threading.Semaphore(0)
        self.leaving = False  # the main thread is on its way out already
        self._error: TandemError | None = None
        self._failures: list[RankFailure] = []
        self._lock = threading.Lock()
        self._explained = threading.Event()
        self._closed = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._handler = signal.signal(WAKE, self._unwind) if self._on_main_thread else None
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(on_second_ctrl_c(self._give_up))

    def add(self, rank: int, control: ControlSocket) -> None:
        """Start to watch a rank."""
        self.controls[rank] = control
        threading.Thread(target=self._listen, args=(rank, control), daemon=True).start()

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
        for control in self.controls.values():
            if not abort:
                control.send(dismissed=True)
            if self.processes or not abort:  # otherwise they wait on it, while this process prints its error
                control.close()
        if self._on_main_thread:
            signal.signal(WAKE, self._handler or signal.SIG_DFL)

    def reap(self) -> None:
        """Wait for the ranks that rank 0 started, and kill any that stays."""
        for process in self.processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_LEAVE)
            process.kill()
            process.wait()

    def _listen(self, rank: int, control: ControlSocket) -> None:
        while (message := control.receive()).get("ready"):
            self.ready.release()
        with self._lock:
            if self._closed.is_set():
                return
            self._failures.append(RankFailure(rank, message))
            if len(self._failures) > 1:
                return
        time.sleep(0.3)  # a rank that is killed breaks its neighbours' collectives, and their reports may come first
        self._end_with(self._explain(min(self._failures, key=lambda failure: bool(failure.report))))

    def _give_up(self) -> None:
        """Free a main thread that waits for a frozen rank, and so cannot hear Ctrl-C."""
        if self._closed.wait(SECONDS_TO_OBEY):
            return
        with self._lock:
            if self._failures:
                return
            self._failures.append(RankFailure(0, {}))  # so that the ranks' deaths are not reported as the cause
        self._end_with(TandemError("A second Ctrl-C ended the wait for the other ranks. The last checkpoint stands."))

    def _end_with(self, error: TandemError) -> None:
        self._error = error
        self._abort()
        self._explained.set()
        if self._on_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, WAKE)
        if not self._closed.wait(SECONDS_TO_LEAVE):  # it is stuck in native code, as in NCCL
            print(f"error: {printable(str(self._error))}", file=sys.stderr, flush=True)
            os._exit(1)

    def _explain(self, failure: RankFailure) -> TandemError:
        rank = failure.rank
        report = failure.report
        if report.get("is_input"):
            return InputError(report["summary"])
        message = f"Rank {rank} failed: {report['summary']}" if report else f"Rank {rank} {self._fate(rank)}."
        logger.error(f"Rank {rank} failed:\n{report['traceback']}" if report else message)
        return TandemError(message)

    def _fate(self, rank: int) -> str:
        with contextlib.suppress(KeyError, subprocess.TimeoutExpired):
            status = self.processes[rank].wait(5)
            if status == -signal.SIGKILL:
                return "was killed by SIGKILL. If memory ran out, `tandem plan` suggests a layout that fits"
            return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return "died, or its machine cannot be reached"

    def _abort(self) -> None:
        for control in self.controls.values():
            control.send(abort=True)
        for process in self.processes.values():
            process.kill()

    def _unwind(self, *_: object) -> None:
        if self._error and not self.leaving:
            self.leaving = True
            raise RankLost(str(self._error))
