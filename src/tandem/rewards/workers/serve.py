"""Inside a worker: loads one function, then answers calls until it is killed.

The first reply is the function's signature, or why it cannot be loaded. During a call, a reply is either the seconds
that the call has left, or its outcome.
"""

import builtins
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from tandem.errors import InputError
from tandem.rewards.calls import AsyncCalls, call_function
from tandem.rewards.outcome import Outcome, RewardFailure
from tandem.rewards.seeding import random_libraries, seed_libraries
from tandem.rewards.signature import Signature
from tandem.rewards.workers.worker import IMPORT_SECONDS, TRANSFER_SECONDS
from tandem.system.user_code import load_object

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(target: str, request_pipe: str, reply_pipe: str) -> None:
    """Serve the function that `target` names on these two file descriptors."""
    del sys.argv[1:]
    requests = Connection(int(request_pipe), writable=False)
    replies = Connection(int(reply_pipe), readable=False)
    _keep_from_children(requests, replies)
    with contextlib.suppress(EOFError, BrokenPipeError):
        _Service(replies).run(target, requests)


def _keep_from_children(*pipes: Connection) -> None:
    """Let the processes that a reward starts have neither the worker's pipes nor its deafness to signals."""

    def after_fork() -> None:
        for pipe in pipes:
            pipe.close()
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for pipe in pipes:
        os.set_inheritable(pipe.fileno(), False)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not passed on to a new program
    os.register_at_fork(after_in_child=after_fork)


class _Service:
    def __init__(self, replies: Connection) -> None:
        self._replies = replies
        self._sending = threading.Lock()
        self._importing = threading.Lock()
        self._imported: set[str] = set()
        self._plain_import = builtins.__import__
        self._seed = 0
        self._deadline: float | None = None  # while a call runs

    def run(self, target: str, requests: Connection) -> None:
        seed_libraries(self._seed)  # what a file draws as it loads is then the same in every worker
        builtins.__import__ = self._import
        try:
            function = _load(target)
        except InputError as error:
            return self._send(RewardFailure(str(error)))
        except (Exception, SystemExit) as error:
            failure = RewardFailure.of(error)
            return self._send(RewardFailure(f"loading {target} {failure.what}:\n{failure.detail}"))
        self._send(Signature.of(function))
        async_calls = AsyncCalls()
        while True:
            request = requests.recv_bytes()
            self._set_deadline(TRANSFER_SECONDS)
            try:
                call, timeout = pickle.loads(request)
            except (AttributeError, ImportError) as error:
                outcome = Outcome(failure=RewardFailure("cannot receive its columns in a worker process", str(error)))
            else:
                self._seed = call.seed
                seed_libraries(call.seed)
                self._set_deadline(timeout)
                started = time.monotonic()
                (outcome,) = async_calls.finish([call_function(function, call)])
                outcome.seconds = time.monotonic() - started
            self._deadline = None
            self._send(outcome)

    def _send(self, reply: object) -> None:
        with self._sending:
            self._replies.send(reply)

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._send(seconds)

    def _import(self, name: str, *args: Any, **kwargs: Any) -> ModuleType:
        """Import with the deadline held, and seed the libraries that this brings in.

        A slow `import` inside the function would otherwise time out in every new worker, and so for ever.
        """
        is_known = name in sys.modules or name in self._imported
        if is_known or self._replies.closed or not self._importing.acquire(blocking=False):
            return self._plain_import(name, *args, **kwargs)
        self._imported.add(name)
        seeded = random_libraries()
        seconds_left = self._deadline and self._deadline - time.monotonic()
        if seconds_left:
            self._set_deadline(IMPORT_SECONDS)
        try:
            module = self._plain_import(name, *args, **kwargs)
            seed_libraries(self._seed, random_libraries() - seeded)
            return module
        finally:
            if seconds_left and self._deadline:
                self._set_deadline(seconds_left)
            self._importing.release()


def _load(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    found = load_object(target)
    if not callable(found) or isinstance(found, type):
        raise InputError(f"{name!r} in {source} is not a function. Name a function or a callable object.")
    return found
