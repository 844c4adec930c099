"""Starts a rank, a server or a reward's worker as a child process that cannot outlive its parent.

Each runs under a supervisor, because a process that is stuck in C code notices nothing, and one that is killed cleans
up nothing. The supervisor is this file, run as a script.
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

# Each asks a run to save and end. Slurm sends SIGUSR1 before a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
SECONDS_TO_CLEAN_UP = 3.0


def python_path() -> str:
    """Return the PYTHONPATH with which a child imports the same modules as this process."""
    return os.pathsep.join(path or os.curdir for path in sys.path)


def describe_exit(status: int | None, memory_advice: str) -> str:
    """Say how a process has ended, from the status that `Child.wait` gave. The advice is added after a SIGKILL."""
    if status is None:
        return "died, or its machine cannot be reached"
    if status - 128 == signal.SIGKILL:
        return f"was killed by SIGKILL. {memory_advice}"
    is_signal = status - 128 in set(signal.Signals)
    return f"was killed by {signal.Signals(status - 128).name}" if is_signal else f"exited with status {status}"


class Child:
    """Runs a command under a supervisor, which ends it and all its descendants once this process is done with it.

    The command starts with the `STOP_SIGNALS` ignored: a scheduler signals every process of a job, and the trainer
    needs its children in order to save.
    """

    def __init__(
        self, command: Sequence[str], grace: float = 0.0, pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        """`grace` is the seconds between SIGTERM and SIGKILL. `pass_fds` and the options are `subprocess.Popen`'s."""
        self._grace = grace
        self._status: int | None = None
        arguments = [str(os.getpid()), str(grace), ",".join(map(str, pass_fds))]
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", __file__, *arguments, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=pass_fds,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
            **options,
        )

    def wait(self, seconds: float | None = None) -> int | None:
        """Wait for the command. Returns its status, 128 plus the signal that killed it, or None if it runs on."""
        try:
            code = self._supervisor.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if code < 0 and self._status is None:  # the supervisor was killed, and has cleaned up nothing
            _kill_all(lambda: _session(self._supervisor.pid))
        self._status = _as_shell_status(code)
        return self._status

    def has_ended(self) -> bool:
        """Whether the command has ended."""
        return self.wait(0) is not None

    def dismiss(self) -> None:
        """Tell the supervisor to end the command, without waiting."""
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError, ValueError), self._supervisor.stdin as pipe:
            pipe.write(b"\n")  # closing is not enough where a fork of this process holds the pipe too
        self._supervisor.send_signal(signal.SIGCONT)  # it may have been stopped

    def close(self) -> int | None:
        """End the command and its descendants, and return its status. Any thread may call this, more than once."""
        self.dismiss()
        if self.wait(self._grace + 2 * SECONDS_TO_CLEAN_UP) is None:  # the supervisor is frozen
            _kill_all(lambda: psutil.Process(self._supervisor.pid).children(recursive=True))
            self._supervisor.kill()
        return self.wait()


def _supervise(owner: int, grace: float, descriptors: list[int], command: list[str]) -> int:
    """Run the command until it ends, or its owner dies or dismisses it. Leave no descendant, and return its status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, no exit status could be read
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphans stay its descendants, whatever their group or session
    _prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # if it has been stopped, it wakes to clean up when its owner dies
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            process_group=0,
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
        return 127
    for descriptor in descriptors:
        os.close(descriptor)

    def has_ended() -> bool:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:  # adopted orphans too
                if reaped[0] == process.pid:
                    process.returncode = os.waitstatus_to_exitcode(reaped[1])
        return process.returncode is not None

    while not has_ended() and os.getppid() == owner and not select.select([0], [], [], 0.2)[0]:
        pass
    deadline = time.monotonic() + grace
    while not has_ended() and (left := deadline - time.monotonic()) > 0:
        process.terminate()  # again and again, as a command that is still starting ignores it
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(left, 5))
    _kill_all(lambda: psutil.Process().children(recursive=True))
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)  # only Linux adopts orphans
    return _as_shell_status(process.returncode if has_ended() else -signal.SIGKILL)


def _kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    """Kill processes until no more are found, since one may fork just before it is killed."""
    deadline = time.monotonic() + SECONDS_TO_CLEAN_UP
    while time.monotonic() < deadline:
        living = 0
        for process in find():
            with contextlib.suppress(psutil.Error):
                living += process.status() != psutil.STATUS_ZOMBIE
                process.kill()
        if not living:
            return
        time.sleep(0.005)


def _session(leader: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.getsid(process.pid) == leader:
                members.append(process)
    return members


def _as_shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


if __name__ == "__main__":
    passed = [int(word) for word in sys.argv[3].split(",") if word]
    os._exit(_supervise(int(sys.argv[1]), float(sys.argv[2]), passed, sys.argv[4:]))
