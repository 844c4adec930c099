"""The trainer's handle on one worker process."""

import contextlib
import enum
import os
import pickle
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.rewards.outcome import Failure, Outcome
from tandem.rewards.signature import Signature

IMPORT_SECONDS = 600.0  # imports do not count against a deadline, but they must end too


class Clock(enum.Enum):
    """Sent by a worker before and after an import."""

    STOP = enum.auto()
    GO = enum.auto()


class Worker:
    """A fresh interpreter with one function loaded. It never sees the trainer's `__main__` or its threads."""

    def __init__(self, target: str) -> None:
        self.owner = os.getpid()
        self.started = self.deadline = self._remaining = 0.0
        their_requests, self._requests = Pipe(duplex=False)  # one-way pipes are not sockets
        self.replies, their_replies = Pipe(duplex=False)
        with their_requests, their_replies:
            pipes = (their_requests.fileno(), their_replies.fileno())
            script = Path(__file__).with_name("supervisor.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", script, *map(str, (self.owner, *pipes))],
                stdin=subprocess.PIPE,
                stdout=2,  # what a reward prints must not end up in a command's JSON
                pass_fds=pipes,
                start_new_session=True,  # Ctrl-C is the trainer's to handle
                env={"PYTHONHASHSEED": "0"} | dict(os.environ),  # the order of a set is the same in every worker
            )
        try:
            self.signature = self._load(target)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self.replies.closed

    def send(self, keywords: dict[str, Any], count: int, timeout: float) -> None:
        try:
            request = pickle.dumps((keywords, count))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            advice = "Keep the data's columns to plain values, or pass the reward as a Python callable."
            raise InputError(f"A column cannot be sent to a reward's worker process: {error}. {advice}") from None
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death
            self._requests.send_bytes(request)
        self.started = time.monotonic()
        self.deadline = self.started + timeout
        self._remaining = timeout

    def receive(self) -> Outcome | None:
        """The call's outcome, or None while it runs."""
        while self.replies.poll():
            try:
                reply = self.replies.recv()
            except (EOFError, OSError):
                return Outcome(failure=Failure("crashed its worker process", self._cause_of_death(), mark="crash"))
            now = time.monotonic()
            if reply is Clock.STOP:
                self._remaining, self.deadline = self.deadline - now, now + IMPORT_SECONDS
            elif reply is Clock.GO:
                self.deadline = now + self._remaining
            else:
                reply.seconds = now - self.started
                return reply
        return None

    def close(self) -> None:
        """Kill the worker and whatever it started."""
        if self.is_open:
            self._process.communicate(b"stop")
            self._requests.close()
            self.replies.close()

    def _load(self, target: str) -> Signature:
        try:
            self._requests.send((sys.path, target))
            if not self.replies.poll(IMPORT_SECONDS):
                raise InputError(f"loading {target} did not end within {IMPORT_SECONDS:.0f} seconds.")
            reply = self.replies.recv()
        except (EOFError, OSError):
            raise InputError(f"loading {target} crashed its worker process. {self._cause_of_death()}") from None
        if isinstance(reply, Failure):
            raise InputError(reply.what)
        return reply

    def _cause_of_death(self) -> str:
        self.close()
        status = self._process.returncode
        if status - 128 not in signal.valid_signals():
            return f"The process exited with status {status}."
        hint = " It may have run out of memory." if status - 128 == signal.SIGKILL else ""
        return f"The process died of signal {status - 128} ({signal.strsignal(status - 128)}).{hint}"
