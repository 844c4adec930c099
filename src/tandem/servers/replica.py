"""Starts one server, watches its health, and takes it out of use when it fails. Its coroutines share one event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tandem.errors import TandemError
from tandem.servers.clients.base import Description, ServerClient
from tandem.servers.clients.connection import Refused, ServerFailed
from tandem.servers.process import ManagedServer
from tandem.types import ServersLost

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# Not a coroutine: a task that is cancelled before it starts would leave that unawaited.
Work = Callable[[ServerClient], Coroutine[Any, Any, Result]]

PING_EVERY = 2.0
PING_SECONDS = 60.0


class Replica:
    """One server of the pool, whether Tandem starts it or attaches to it."""

    def __init__(self, source: str | ManagedServer, connect: Callable[[str], ServerClient]) -> None:
        """`source` is the URL of a running server, or a server to start."""
        self.managed = None if isinstance(source, str) else source
        self.url = source if isinstance(source, str) else ""
        self.description = Description()
        self.is_up = False
        self.failure = ""
        self.setbacks = 0  # failures since it last finished its share of a batch
        self._connect = connect
        self._tasks: set[asyncio.Task[Any]] = set()

    def report(self) -> str:
        """Say what went wrong with the server."""
        return f"The server {self.managed.name if self.managed else f'at {self.url}'} {self.failure}"

    async def come_up(self, patience: float) -> bool:
        """Start the server or find it, and return whether it is ready.

        One that Tandem did not start may be silent for `patience` seconds. Its weights are unknown until the next
        update, so it is for the caller to `admit` it then.
        """
        try:
            if self.managed:
                self.url = await self.managed.start()
            self.client = self._connect(self.url)
            await self._until_healthy(patience)
            self.description = await self._call(lambda client: client.describe())
        except ServersLost as absence:  # no setback, as its node may come back at any time
            self.failure = str(absence)
            return False
        except ServerFailed as failure:
            if self.managed or not self.failure:
                self.failure = str(failure)
                self.setbacks += 1
            if self.managed:
                self.managed.dismiss()
            return False
        return True

    async def admit(self) -> None:
        """Put the server to use, and start to watch its health."""
        self.is_up = True
        self._watcher = asyncio.create_task(self._watch())

    async def run(self, work: Work[Result]) -> Result | None:
        """Do some work on the server. Returns None if the server fails, which takes it out of use."""
        if not self.is_up:
            return None
        task = asyncio.create_task(self._call(work))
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
        """Take the server out of use, cancel its work and, if Tandem started it, end it."""
        if not self.is_up:
            return
        self.is_up = False
        self.failure = reason
        self.setbacks += 1
        logger.warning(self.report())
        for task in (*self._tasks, self._watcher):
            task.cancel()
        if self.managed:
            self.managed.dismiss()

    async def _until_healthy(self, patience: float) -> None:
        timeout = self.client.connection.timeout
        started = heard = time.monotonic()
        while True:
            try:
                await self.client.check_ready(min(timeout, PING_SECONDS, patience))
                return
            except ServerFailed as failure:
                self._check_process()
                now = time.monotonic()
                status = failure.status if isinstance(failure, Refused) else 0
                if 400 <= status < 500 and not self.managed:
                    raise ServerFailed(f"{failure}\nDoes it run {self.client.NAME}? See generator.engine.") from None
                if self.managed or (status == 503 and not self.failure):  # still loading
                    heard = now
                if now - started > timeout or now - heard > patience:
                    raise ServerFailed(f"was not ready after {now - started:.0f} s: it {failure}") from None
            await asyncio.sleep(0.25)

    async def _watch(self) -> None:
        """Ping the server while it works. Otherwise a frozen one would be noticed only at a request's deadline."""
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
        if self.managed and (log_tail := self.managed.log_tail()) is not None:
            raise ServerFailed(f"has ended:\n{log_tail}")

    async def _call(self, work: Work[Result]) -> Result:
        try:
            return await work(self.client)
        except (AttributeError, LookupError, TypeError) as error:
            raise ServerFailed(
                f"did not answer as {self.client.NAME} would ({error!r}). Check generator.engine, and its version."
            ) from error
