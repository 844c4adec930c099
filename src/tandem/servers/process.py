"""The servers that Tandem starts, and their processes."""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Protocol

from tandem.servers.clients.commands import Command
from tandem.system.child import Child
from tandem.system.network import LOOPBACK, TOKEN_VARIABLE, reserve_port, url_of

# With these of torchrun's, a server would take itself for one of the trainer's ranks.
LAUNCHER_VARIABLES = re.compile(r"(LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
TAIL_BYTES = 2**16
TAIL_LINES = 12
SECONDS_TO_COPY = 2.0
EXCEPTION = re.compile(r"\b\w+Error: ")


class ManagedServer(Protocol):
    """A server that Tandem starts, on this machine or on a generator node."""

    @property
    def name(self) -> str:
        """Where the server runs. In messages, it follows the words "The server"."""

    async def start(self) -> str:
        """Start the server anew, and return its URL. It may not be ready yet."""

    def log_tail(self) -> str | None:
        """Return the end of the server's log if it has ended, and otherwise None."""

    def dismiss(self) -> None:
        """Begin to end the server, without waiting."""

    def close(self) -> None:
        """End the server, and wait until it has gone."""


class LocalServer:
    """A `ManagedServer` on this machine. It keeps one port through all its starts."""

    def __init__(self, command: Callable[[int], Command], token: str, log: Path, host: str = LOOPBACK) -> None:
        """`command` builds the server's command for the port that is reserved here."""
        port, self._reservation = reserve_port(host)
        self._url = url_of(host, port)
        self.command = command(port)
        self._token = token
        self._log = log
        self._process: ServerProcess | None = None
        self.name = f"at {self._url} (its log is {log})"

    def launch(self) -> str:
        """Start the process, and return the server's URL."""
        self._process = ServerProcess(self.command, self._token, self._log)
        return self._url

    async def start(self) -> str:
        if self._process:
            await asyncio.to_thread(self._process.close)
        return self.launch()

    def log_tail(self) -> str | None:
        return self._process.log_tail() if self._process and self._process.has_ended() else None

    def dismiss(self) -> None:
        if self._process:
            self._process.dismiss()

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._reservation.close()


class ServerProcess:
    """Runs a server, which cannot outlive this process, and logs its output."""

    def __init__(self, command: Command, token: str | None, log: Path | None) -> None:
        """Without a `log`, its output goes to this process's."""
        self._log = log
        self._is_dismissed = False
        variables = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
        variables |= command.variables | {TOKEN_VARIABLE: token or "", "PYTHONUNBUFFERED": "1"}
        # Only its owner may read the log, because engines print their arguments.
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600) if log else os.dup(1)
        destination = os.fdopen(descriptor, "wb", buffering=0)
        self._log_start = log.stat().st_size if log else 0
        ours, theirs = os.pipe()
        try:
            self._child = Child(command.words, command.grace, stdout=theirs, stderr=theirs, env=variables)
        finally:
            os.close(theirs)
        arguments = (os.fdopen(ours, "rb"), destination, (token or "").strip().encode())
        self._copier = threading.Thread(target=self._copy_output, args=arguments, name="tandem-server-log", daemon=True)
        self._copier.start()

    def has_ended(self) -> bool:
        """Whether the server has ended."""
        return self._child.has_ended()

    def log_tail(self) -> str:
        """Return the last lines of the log, and the last exception before them, indented for a message."""
        assert self._log is not None
        self._copier.join(SECONDS_TO_COPY)
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        # An engine's worker fails first. Its parent's traceback follows, and does not say why.
        causes = [line for line in lines[:-TAIL_LINES] if EXCEPTION.search(line)]
        shown = [*causes[-1:], *["..."] * bool(causes), *lines[-TAIL_LINES:]]
        return "\n".join(f"    {line[:600]}" for line in shown)

    def wait(self) -> None:
        """Wait until the server ends by itself."""
        self._child.wait()
        self._copier.join(SECONDS_TO_COPY)

    def dismiss(self) -> None:
        """Begin to end the server, without waiting."""
        self._is_dismissed = True
        self._child.dismiss()

    def close(self) -> None:
        """End the server and every process that it started."""
        self.dismiss()
        self._child.close()
        self._copier.join(SECONDS_TO_COPY)

    def _copy_output(self, output: IO[bytes], destination: IO[bytes], token: bytes) -> None:
        def write(line: bytes) -> None:
            with contextlib.suppress(OSError):  # a full disk must not block the server
                destination.write(line)

        with output, destination:
            for line in output:
                write(line.replace(token, b"<token>") if token else line)  # engines print their keys
            if not self._is_dismissed:
                write(f"The server ended with status {self._child.wait()}.\n".encode())
