"""A server that Tandem starts. It cannot outlive its owner."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tandem.servers.clients.commands import STANDALONE, Command
from tandem.system.network import TOKEN_VARIABLE

# With these of torchrun's, a server would take itself for one of the trainer's ranks.
LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)
TAIL_BYTES, TAIL_LINES = 2**16, 12


class ServerProcess:
    def __init__(self, command: Command, token: str | None, log: Path | None) -> None:
        """Without a `log`, its output is this process's."""
        self._log, self._grace = log, command.grace
        variables = {
            name: value
            for name, value in os.environ.items()
            if name not in LAUNCHER_VARIABLES and not name.startswith("TORCHELASTIC_")
        }
        variables |= command.variables | {TOKEN_VARIABLE: token or "", "PYTHONUNBUFFERED": "1"}
        supervisor = [sys.executable, "-I", str(STANDALONE / "tandem_supervisor.py"), str(os.getpid())]
        with log.open("ab") if log else contextlib.nullcontext() as output:
            self._log_start = output.tell() if output else 0
            self._supervisor = subprocess.Popen(
                [*supervisor, str(command.grace), *command.words],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=variables,
                start_new_session=True,
            )
        self._swept = False

    def has_ended(self) -> bool:
        if not self._swept and self._supervisor.poll() is not None:
            self._sweep()  # in case it was the supervisor that was killed
        return self._swept

    def last_words(self) -> str:
        assert self._log is not None
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            return "\n".join(
                f"    {line[:300]}" for line in log.read().decode(errors="replace").splitlines()[-TAIL_LINES:]
            )

    def wait(self) -> None:
        self._supervisor.wait()

    def dismiss(self) -> None:
        """Without waiting."""
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError, ValueError), self._supervisor.stdin as pipe:
            pipe.write(b"\n")

    def close(self) -> None:
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(self._grace + 10)
        if not self._swept:
            self._sweep()
        self._supervisor.wait()

    def _sweep(self) -> None:
        self._swept = True
        with contextlib.suppress(OSError):
            os.killpg(self._supervisor.pid, signal.SIGKILL)
