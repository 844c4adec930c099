"""The trainer's handle on one worker process."""

import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing import Pipe

from tandem.errors import InputError
from tandem.rewards.calls import RewardCall
from tandem.rewards.outcome import Outcome, RewardFailure
from tandem.rewards.signature import Signature
from tandem.system.child import Child, describe_exit

IMPORT_SECONDS = 600.0  # for loading the function
TRANSFER_SECONDS = 5.0  # a worker that takes longer to accept a call, or to finish a reply, is frozen
START = "import sys; sys.path[:] = sys.argv[4:]; from tandem.rewards.workers.serve import main; main(*sys.argv[1:4])"


class RewardWorker:
    """A fresh interpreter with one function loaded. It never sees the trainer's `__main__` or its threads."""

    def __init__(self, target: str) -> None:
        """Load the function that `target` names. Raises InputError if that fails."""
        self.owner = os.getpid()
        self.has_accepted = False  # the last call; a worker that dies before that is no fault of the call
        self.started = 0.0
        self.deadline = 0.0
        their_requests, self._requests = Pipe(duplex=False)  # one-way pipes are not sockets
        self.replies, their_replies = Pipe(duplex=False)
        with their_requests, their_replies:
            pipes = (their_requests.fileno(), their_replies.fileno())
            self._child = Child(
                [sys.executable, "-u", "-c", START, target, *map(str, pipes), *map(str, sys.path)],
                pass_fds=pipes,
                stdout=2,  # what a reward prints must not end up in a command's JSON
                env={"PYTHONHASHSEED": "0"} | dict(os.environ),  # the order of a set is the same in every worker
            )
        try:
            self.signature = self._wait_until_loaded(target)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """Whether it can take another call."""
        return not self.replies.closed

    def send(self, call: RewardCall, timeout: float) -> None:
        """Begin a call, whose outcome `receive` gives."""
        try:
            request = pickle.dumps((call, timeout))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            advice = "Keep the data's columns to plain values, or pass the reward as a Python callable."
            raise InputError(f"A column cannot be sent to a reward's worker process: {error}. {advice}") from None
        self.has_accepted = False
        with self._killed_if_frozen(), contextlib.suppress(BrokenPipeError):  # `receive` reports the death
            self._requests.send_bytes(request)
        self.started = time.monotonic()
        self.deadline = self.started + TRANSFER_SECONDS

    def receive(self) -> Outcome | None:
        """Return the call's outcome, or None while it runs."""
        while self.replies.poll():
            try:
                with self._killed_if_frozen():
                    reply = self.replies.recv()
            except (EOFError, OSError):
                failure = RewardFailure("crashed its worker process", self._cause_of_death(), mark="crash")
                return Outcome(failure=failure)
            if isinstance(reply, Outcome):
                return reply
            self.has_accepted = True
            self.deadline = time.monotonic() + reply
        return None

    def close(self) -> None:
        """Kill the worker and whatever it started."""
        self._child.close()
        self._requests.close()
        self.replies.close()

    @contextlib.contextmanager
    def _killed_if_frozen(self) -> Iterator[None]:
        """Kill the worker if the block takes too long. A large message blocks until the worker reads it or dies."""
        timer = threading.Timer(TRANSFER_SECONDS, self._child.close)
        try:
            timer.start()
            yield
        finally:
            timer.cancel()

    def _wait_until_loaded(self, target: str) -> Signature:
        try:
            if not self.replies.poll(IMPORT_SECONDS):
                raise InputError(f"loading {target} did not end within {IMPORT_SECONDS:.0f} seconds.")
            reply = self.replies.recv()
        except (EOFError, OSError):
            raise InputError(f"loading {target} crashed its worker process. {self._cause_of_death()}") from None
        if isinstance(reply, RewardFailure):
            raise InputError(reply.what)
        return reply

    def _cause_of_death(self) -> str:
        self.close()
        return f"The process {describe_exit(self._child.wait(), 'It may have run out of memory')}."
