"""Child processes that end with this one, however it ends.

`die_with_parent` is enough for a process that starts no others. `Child` also ends every descendant of its command,
which takes a supervisor: a process that is stuck in C code notices nothing, and one that is killed cleans up nothing.
The supervisor is this file, run as a script. It is two processes, one under the other, so that either can be killed
and the other still cleans up.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
SECONDS_TO_CLEAN_UP = 3.0


def python_path() -> str:
    """The PYTHONPATH with which a child imports what this process does."""
    return os.pathsep.join(path or os.curdir for path in sys.path)


def die_with_parent(number: int) -> None:
    """Have Linux send this process a signal when the thread that started it ends."""
    _prctl(PR_SET_PDEATHSIG, number)


class Child:
    """Runs a command under a supervisor, which ends it and all its descendants once this process is done with it.

    The command starts with SIGINT, SIGTERM and SIGHUP ignored: a scheduler signals every process of a job, and the
    trainer needs its children in order to save.
    """

    def __init__(
        self, command: Sequence[str], grace: float = 0.0, pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        """`grace` is the seconds between SIGTERM and SIGKILL. `pass_fds` and the options are `subprocess.Popen`'s."""
        self._grace = grace
        arguments = [str(os.getpid()), str(grace), ",".join(map(str, pass_fds))]
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", __file__, *arguments, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=pass_fds,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
            **options,
        )

    def wait(self) -> int:
        """Wait for the command to end. Returns its exit status, or 128 plus the signal that killed it."""
        return _as_shell_status(self._supervisor.wait())

    def has_ended(self) -> bool:
        """Whether the command has ended."""
        return self._supervisor.poll() is not None

    def dismiss(self) -> None:
        """Tell the supervisor to end the command, without waiting."""
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError, ValueError), self._supervisor.stdin as pipe:
            pipe.write(b"\n")  # closing is not enough where a fork of this process holds the pipe too

    def close(self) -> int:
        """End the command and its descendants, and return its status. Any thread may call this, more than once."""
        self.dismiss()
        try:
            self._supervisor.wait(self._grace + 2 * SECONDS_TO_CLEAN_UP)
        except subprocess.TimeoutExpired:  # the supervisor is frozen
            _kill_descendants(self._supervisor.pid)
            self._supervisor.kill()
        return self.wait()


def _supervise(owner: int, grace: float, descriptors: list[int], command: list[str]) -> int:
    """Fork into the outer and the inner supervisor. The outer watches over the inner as that does over the command."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, no exit status could be read
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphans stay its descendants, whatever their group or session
    outer = os.getpid()
    inners_input, to_inner = os.pipe()
    if inner := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        return _watch(owner, inner, lambda: os.close(to_inner), grace + SECONDS_TO_CLEAN_UP)

    os.setpgid(0, 0)
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    os.dup2(inners_input, 0)
    os.close(to_inner)
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            process_group=0,
            preexec_fn=lambda: die_with_parent(signal.SIGKILL),
        )
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
        return 127
    for descriptor in descriptors:
        os.close(descriptor)
    return _watch(outer, process.pid, lambda: os.kill(process.pid, signal.SIGTERM), grace)


def _watch(parent: int, child: int, ask_to_end: Callable[[], None], grace: float) -> int:
    """Wait until the child ends, or the parent dies or dismisses it. Then leave no descendant, and give its status."""
    statuses: dict[int, int] = {}

    def has_ended() -> bool:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:  # adopted orphans too
                if reaped[0] == child:
                    statuses[child] = os.waitstatus_to_exitcode(reaped[1])
        return child in statuses

    while not has_ended() and os.getppid() == parent and not select.select([0], [], [], 0.2)[0]:
        pass
    if not has_ended():
        ask_to_end()
        deadline = time.monotonic() + grace
        while not has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)
    _kill_descendants(os.getpid())
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)  # only Linux adopts orphans
    has_ended()
    return _as_shell_status(statuses.get(child, -signal.SIGKILL))


def _kill_descendants(pid: int) -> None:
    """Kill them until none is left, since one may fork just before it is killed."""
    deadline = time.monotonic() + SECONDS_TO_CLEAN_UP
    while time.monotonic() < deadline:
        living = 0
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                living += process.status() != psutil.STATUS_ZOMBIE
                process.kill()
        if not living:
            return
        time.sleep(0.005)


def _as_shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


if __name__ == "__main__":
    passed = [int(word) for word in sys.argv[3].split(",") if word]
    os._exit(_supervise(int(sys.argv[1]), float(sys.argv[2]), passed, sys.argv[4:]))
