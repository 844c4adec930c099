"""Drives the servers of a run from ordinary threads."""

import asyncio
import concurrent.futures
import contextlib
import resource
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from tandem.errors import TandemError
from tandem.servers.clients.base import ServerClient
from tandem.servers.clients.connection import Refused, ServerFailed
from tandem.servers.replica import Replica, Work
from tandem.system.event_loop import EventLoopThread
from tandem.types import Request, ServersLost, Turn

Result = TypeVar("Result")

# How long a server that Tandem did not start may be silent: at the start of a run, and after a failure.
ATTACH_SECONDS = 30.0
RETURN_SECONDS = 10.0
MAX_SETBACKS = 3  # in a row, after which a server is given up


class Fleet:
    """Shares requests among the servers that are up, and brings back those that have failed."""

    def __init__(self, replicas: list[Replica], capacity: int) -> None:
        """`capacity` is the number of samples that one model is given at a time."""
        self.replicas = replicas
        self.capacity = capacity
        self._returning: dict[Replica, Future[bool]] = {}
        self._loop = EventLoopThread("servers")
        self._load = Counter[Replica]()  # samples under way
        self._homes: dict[int, Replica] = {}  # by seed: the server that has a group's earlier turns cached
        self._load_fell = asyncio.Condition()
        self._sockets = asyncio.Semaphore(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 64))

    @property
    def up(self) -> list[Replica]:
        """The servers that are in use."""
        return [replica for replica in self.replicas if replica.is_up]

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine on the event loop that talks to the servers."""
        return self._loop.submit(work)

    def on_all(self, work: Work[Result]) -> dict[Replica, Result | None]:
        """Do this work on every server. Returns the results of those that are still up afterwards."""
        calls = {replica: self.submit(replica.run(work)) for replica in self.up}
        results = {replica: call.result() for replica, call in calls.items()}
        return {replica: result for replica, result in results.items() if replica.is_up}

    def start(self) -> None:
        """Start or find every server that is not up, and wait until all are ready."""
        calls = {self.submit(each.come_up(ATTACH_SECONDS)): each for each in self.replicas if not each.is_up}
        for call in concurrent.futures.as_completed(calls):
            if not call.result():
                raise TandemError(calls[call].report())
            self.submit(calls[call].admit()).result()

    def revive(self) -> None:
        """Restart the servers that have failed, and admit those that are back. It waits only while none is up."""
        for replica in self.replicas:
            if not replica.is_up and replica not in self._returning and replica.setbacks < MAX_SETBACKS:
                self._returning[replica] = self.submit(replica.come_up(RETURN_SECONDS))
        while True:
            for replica in [replica for replica, call in self._returning.items() if call.done()]:
                if self._returning.pop(replica).result():
                    self.submit(replica.admit()).result()
            if self.up or not self._returning:
                return
            concurrent.futures.wait(self._returning.values(), return_when=concurrent.futures.FIRST_COMPLETED)

    def lost(self) -> ServersLost:
        """The error for when no server is up."""
        return ServersLost("\n".join(["No server is left.", *(replica.report() for replica in self.replicas)]))

    async def generate(self, request: Request) -> list[Turn]:
        """Give the request to its group's server or else the least busy one, and to another if that one fails."""
        async with self._sockets:
            while True:
                home = self._homes.get(request.seed)
                replica = self._homes[request.seed] = home if home and home.is_up else await self._least_busy()
                self._load[replica] += request.samples
                try:
                    samples = await replica.run(partial(generate, request=request))
                finally:
                    self._load[replica] -= request.samples
                    async with self._load_fell:
                        self._load_fell.notify_all()
                if samples is not None:
                    return samples

    def forget_groups(self) -> None:
        """Forget which server had which group, as new weights clear their caches."""
        self._homes = {}

    def close(self) -> None:
        """End every request, and the servers that Tandem started."""
        try:
            self._loop.close(last=self._leave_attached_servers())
        finally:
            managed = [replica.managed for replica in self.replicas if replica.managed]
            for server in managed:
                server.dismiss()
            for server in managed:
                server.close()

    async def _least_busy(self) -> Replica:
        async with self._load_fell:
            while self.up:
                replica = min(self.up, key=lambda replica: self._load[replica] / replica.description.replicas)
                if self._load[replica] < self.capacity * replica.description.replicas:
                    return replica
                await self._load_fell.wait()
        raise self.lost()

    async def _leave_attached_servers(self) -> None:
        detachments = [replica.client.detach() for replica in self.up if not replica.managed]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*detachments, return_exceptions=True), 5)


async def generate(client: ServerClient, request: Request) -> list[Turn]:
    """Send a request to one server. A refusal that any other server would repeat ends the run."""
    try:
        samples = await client.generate(request)
    except Refused as refusal:
        if refusal.status >= 500 or refusal.status in (408, 429):
            raise
        raise TandemError(f"The server at {client.connection.url} {refusal}") from None
    if len(samples) != request.samples:
        raise ServerFailed(f"gave {len(samples)} samples in place of {request.samples}")
    return samples
