"""Inside a worker: loads one function, then answers calls until it is killed.

The first reply is the function's signature, or why it cannot be loaded. During a call, a reply is either the seconds
that the call has left, or its outcome.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from tandem.errors import InputError
from tandem.rewards.calls import call_function, finish
from tandem.rewards.outcome import Outcome, RewardFailure
from tandem.rewards.signature import Signature
from tandem.rewards.workers.worker import TRANSFER_SECONDS
from tandem.system.child import STOP_SIGNALS
from tandem.system.seeding import seed_libraries
from tandem.system.user_code import load_object


def main(target: str, request_pipe: str, reply_pipe: str) -> None:
    """Serve the function that `target` names on these two file descriptors."""
    del sys.argv[1:]
    requests = Connection(int(request_pipe), writable=False)
    replies = Connection(int(reply_pipe), readable=False)
    _keep_from_children(requests, replies)
    with contextlib.suppress(EOFError, BrokenPipeError):
        _Service(replies).run(target, requests)


def _keep_from_children(*pipes: Connection) -> None:
    """Make sure that the processes which a reward starts inherit neither the worker's pipes nor its signal handlers."""

    def after_fork() -> None:
        for pipe in pipes:
            pipe.close()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for pipe in pipes:
        os.set_inheritable(pipe.fileno(), False)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not passed on to a new program
    os.register_at_fork(after_in_child=after_fork)


class _Service:
    def __init__(self, replies: Connection) -> None:
        self._replies = replies
        self._sending = threading.Lock()
        self._seed = 0
        self._timeout: float | None = None  # while a call runs
        self._imported: set[str] = set()

    def run(self, target: str, requests: Connection) -> None:
        seed_libraries(self._seed)  # what a file draws as it loads is then the same in every worker
        sys.meta_path.insert(0, self)
        try:
            function = _load(target)
        except InputError as error:
            return self._send(RewardFailure(str(error)))
        except (Exception, SystemExit) as error:
            failure = RewardFailure.of(error)
            return self._send(RewardFailure(f"loading {target} {failure.what}:\n{failure.detail}"))
        self._send(Signature.of(function))
        while True:
            request = requests.recv_bytes()
            self._send(TRANSFER_SECONDS)
            try:
                call, timeout = pickle.loads(request)
            except (AttributeError, ImportError) as error:
                outcome = Outcome(failure=RewardFailure("cannot receive its columns in a worker process", str(error)))
            else:
                self._seed = call.seed
                seed_libraries(call.seed)
                self._timeout = timeout
                self._send(timeout)
                started = time.monotonic()
                (outcome,) = finish([call_function(function, call)])
                outcome.seconds = time.monotonic() - started
            self._timeout = None
            self._send(outcome)

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        """Python calls this before it imports a module. It restarts the deadline, and seeds NumPy and PyTorch.

        A function that imports a large library would otherwise time out in every new worker, and so for ever.
        """
        if self._timeout and name not in self._imported and not self._replies.closed:
            self._imported.add(name)
            self._send(self._timeout)
        spec = PathFinder.find_spec(name, path) if name in ("numpy", "torch") else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_seed(module: ModuleType) -> None:
                load(module)
                seed_libraries(self._seed, [name])

            spec.loader.exec_module = load_and_seed  # type: ignore[method-assign]
        return spec

    def _send(self, reply: object) -> None:
        with self._sending:
            self._replies.send(reply)


def _load(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    found = load_object(target)
    if not callable(found) or isinstance(found, type):
        raise InputError(f"{name!r} in {source} is not a function. Name a function or a callable object.")
    return found
