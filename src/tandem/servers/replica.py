"""One server through its life: coming up, working, failing and coming back. Its coroutines share one event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tandem.errors import TandemError
from tandem.servers.clients.base import Description, ServerClient
from tandem.servers.clients.commands import Command
from tandem.servers.clients.connection import Refused, ServerFailed
from tandem.servers.process import PORTS_TO_TRY, ServerProcess
from tandem.system import network
from tandem.types import RemoteServer, ServersLost

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# Not a coroutine: a task that is cancelled before it starts would leave that unawaited.
Work = Callable[[ServerClient], Coroutine[Any, Any, Result]]

PING_EVERY = 2.0
PING_SECONDS = 60.0


@dataclass(frozen=True)
class ServerSpec:
    """How to start a server."""

    command: Callable[[int], Command]  # for a port
    token: str
    log: Path


class Replica:
    """One server of the pool, whether Tandem starts it or attaches to it."""

    def __init__(self, source: str | ServerSpec | RemoteServer, connect: Callable[[str], ServerClient]) -> None:
        """`source` is the URL of a running server, the way to start one, or one that a generator node starts."""
        self.spec = source if isinstance(source, ServerSpec) else None
        self.remote = None if isinstance(source, str | ServerSpec) else source
        self.url = source if isinstance(source, str) else ""
        self.process: ServerProcess | None = None
        self.description = Description()
        self.is_up = False
        self.failure = ""
        self.setbacks = 0  # failures since it last finished its share of a batch
        self._connect = connect
        self._tasks: set[asyncio.Task[Any]] = set()

    def report(self) -> str:
        """Say what went wrong with it."""
        if self.remote:
            return f"The server on {self.remote.name} {self.failure}"
        log = f" (its log is {self.spec.log})" if self.spec else ""
        return f"The server at {self.url}{log} {self.failure}"

    async def come_up(self, patience: float) -> bool:
        """Start the server or find it, and return whether it is ready.

        One that Tandem did not start may be silent for `patience` seconds. Its weights are unknown until the next
        update, so it is for the caller to `admit` it then.
        """
        try:
            for ports_left in reversed(range(PORTS_TO_TRY)):
                await self._open()
                try:
                    await self._until_healthy(patience)
                    break
                except ServerFailed as failure:
                    if not ports_left or "address already in use" not in str(failure).lower():
                        raise
            self.description = await self._understood(lambda client: client.describe())
        except ServersLost as absence:  # no setback, as its node may come back at any time
            self.failure = str(absence)
            return False
        except ServerFailed as failure:
            if self.spec or not self.failure:
                self.failure = str(failure)
                self.setbacks = self.setbacks + 1
            if self.process:
                self.process.dismiss()
            return False
        return True

    async def admit(self) -> None:
        """Put it to use, and start to watch its health."""
        self.is_up = True
        self._watcher = asyncio.create_task(self._watch())

    async def run(self, work: Work[Result]) -> Result | None:
        """Do some work on the server. Returns None if the server fails, which takes it out of use."""
        if not self.is_up:
            return None
        task = asyncio.create_task(self._understood(work))
        self._tasks.add(task)
        try:
            await asyncio.wait([task])
            return None if task.cancelled() else task.result()
        except ServerFailed as failure:
            await self.fail(str(failure))
            return None
        finally:
            task.cancel()
            self._tasks.discard(task)

    async def fail(self, reason: str) -> None:
        """Take it out of use, cancel its work and, if Tandem started it, end it."""
        if not self.is_up:
            return
        self.is_up = False
        self.failure = reason
        self.setbacks = self.setbacks + 1
        logger.warning(self.report())
        for task in (*self._tasks, self._watcher):
            task.cancel()
        if self.process:
            self.process.dismiss()

    async def _open(self) -> None:
        if self.spec:
            if self.process:
                await asyncio.to_thread(self.process.close)
            port = network.free_port()
            self.url = network.url_of(network.LOOPBACK, port)
            self.process = ServerProcess(self.spec.command(port), self.spec.token, self.spec.log)
        self.client = self._connect(self.url)

    async def _until_healthy(self, patience: float) -> None:
        timeout = self.client.connection.timeout
        started = heard = time.monotonic()
        patience = PING_SECONDS if self.remote else patience  # time enough to learn that its machine is lost
        while True:
            if await self._has_moved():
                started = heard = time.monotonic()
            try:
                await self.client.check_ready(min(timeout, PING_SECONDS, patience))
                return
            except ServerFailed as failure:
                self._check_process()
                now = time.monotonic()
                status = failure.status if isinstance(failure, Refused) else 0
                if 400 <= status < 500 and not self.process:
                    raise ServerFailed(f"{failure}\nDoes it run {self.client.NAME}? See generator.engine.") from None
                if self.process or (status == 503 and not self.failure):  # still loading
                    heard = now
                if now - started > timeout or now - heard > patience:
                    raise ServerFailed(f"was not ready after {now - started:.0f} s: it {failure}") from None
            await asyncio.sleep(0.25)

    async def _has_moved(self) -> bool:
        """Wait until a remote server's node says that it is ready, and follow it to its present URL."""
        if not self.remote:
            return False
        while (url := self.remote.locate()) is None:
            await asyncio.sleep(0.25)
        if url == self.url:
            return False
        self.url = url
        self.client = self._connect(url)
        return True

    async def _watch(self) -> None:
        """A long request says nothing of a server's health, so a frozen or vanished one would cost a whole deadline."""
        connection = self.client.connection
        try:
            while True:
                await asyncio.sleep(PING_EVERY)
                self._check_process()
                if self._tasks:
                    await connection.get(self.client.PING, min(PING_SECONDS, connection.timeout))
        except (ServerFailed, TandemError) as failure:
            await self.fail(str(failure))

    def _check_process(self) -> None:
        if self.process and self.process.has_ended():
            raise ServerFailed(f"has ended:\n{self.process.last_words()}")

    async def _understood(self, work: Work[Result]) -> Result:
        try:
            return await work(self.client)
        except (AttributeError, LookupError, TypeError) as error:
            raise ServerFailed(
                f"did not answer as {self.client.NAME} would ({error!r}). Check generator.engine, and its version."
            ) from error
