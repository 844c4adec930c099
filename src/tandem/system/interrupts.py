"""Turns Ctrl-C, other signals and a closed standard output into an exception that comes where the run can save."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.system.child import STOP_SIGNALS
from tandem.system.storage import lacks_room


class Interrupted(KeyboardInterrupt):
    """Asks the run to save and end. Its message is the cause, such as the signal's name."""


@dataclass
class _Watch:
    """The signal that has arrived, and whether it may be raised yet."""

    deferrals: int = 0
    received: int | None = None
    lost_output: str | None = None  # what became of the standard output
    raised: bool = False
    has_wakeup_socket: bool = False

    def receive(self, number: int, _: Any) -> None:
        insists = number == signal.SIGINT and self.received is not None  # launchers repeat SIGTERM by themselves
        self.received = self.received or number
        if insists:
            raise KeyboardInterrupt
        self.raise_if_due()

    def raise_if_due(self) -> None:
        cause = signal.Signals(self.received).name if self.received else self.lost_output
        if cause and not self.deferrals and not self.raised:
            self.raised = True
            raise Interrupted(cause)


_watch = _Watch()


class _Output:
    """An output stream that drops what it cannot write, so that no `print` can break off an update or a save."""

    def __init__(self, stream: Any, ends_run: bool) -> None:
        self._stream = stream
        self._ends_run = ends_run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._ends_run and lacks_room(error):
                _watch.lost_output = f"a full disk: the standard output, {Path('/dev/stdout').resolve()}, has no room"
            elif self._ends_run:
                _watch.lost_output = "a closed standard output"
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _restore_defaults() -> None:
    """Restore the default signal handlers in a fork, so that a reward can terminate a process that it has forked."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == _watch.receive:
            signal.signal(number, signal.SIG_DFL)
    if _watch.has_wakeup_socket:  # or the child's signals would count as the parent's
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_restore_defaults)


def was_signalled() -> bool:
    """Whether a signal has asked the run to end, even if it is being held back."""
    return _watch.received is not None


def raise_if_received() -> None:
    """Raise `Interrupted` if a signal has come, even a second time: a user's bare `except:` may have swallowed it."""
    _watch.raised = False
    _watch.raise_if_due()


@contextmanager
def caught() -> Iterator[None]:
    """Turn the first signal in the block into `Interrupted`. A second Ctrl-C raises KeyboardInterrupt at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        wanted.append(signal.SIGHUP)
    if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:  # a script may have its own use for it
        wanted.append(signal.SIGUSR1)
    handlers = {number: signal.signal(number, _watch.receive) for number in wanted}
    try:
        with ExitStack() as streams:
            if sys.stdout is not None:
                streams.enter_context(redirect_stdout(_Output(sys.stdout, ends_run=True)))
            if sys.stderr is not None:
                streams.enter_context(redirect_stderr(_Output(sys.stderr, ends_run=False)))
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _watch.received = None
        _watch.lost_output = None
        _watch.raised = False


@contextmanager
def on_second_ctrl_c(act: Callable[[], None]) -> Iterator[None]:
    """Call `act` on another thread when Ctrl-C follows an earlier signal.

    Python's handlers cannot do this, because they do not run while the main thread waits in native code.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def listen() -> None:
        has_had_one = False
        with reader:
            while received := reader.recv(1):
                if received[0] == signal.SIGINT and has_had_one:
                    act()
                has_had_one = has_had_one or received[0] in STOP_SIGNALS

    with writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        _watch.has_wakeup_socket = True
        threading.Thread(target=listen, name="signals", daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            _watch.has_wakeup_socket = False
            writer.shutdown(socket.SHUT_WR)


@contextmanager
def deferred() -> Iterator[None]:
    """Hold signals back until the end of the block, for work that must not be left half done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _watch.deferrals += 1
    try:
        yield
    finally:
        _watch.deferrals -= 1
    _watch.raise_if_due()
