"""The servers of a run, driven from ordinary threads."""

import asyncio
import concurrent.futures
import contextlib
import math
import os
import resource
import threading
from collections import Counter, deque
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from tandem.errors import TandemError
from tandem.servers.clients.base import Engine
from tandem.servers.clients.connection import Refused, ServerFailed
from tandem.servers.replica import Replica, Work
from tandem.types import Request, Sample, ServersLost

Result = TypeVar("Result")

ATTACH_SECONDS, RETURN_SECONDS = 30.0, 10.0  # how long a server that Tandem did not start may be silent
MAX_SETBACKS = 3  # in a row, after which a server is given up


class Fleet:
    def __init__(self, replicas: list[Replica], capacity: int) -> None:
        """`capacity` is the number of samples that one model is given at a time."""
        self.replicas, self.capacity = replicas, capacity
        self._returning: dict[Replica, Future[bool]] = {}
        self._lock, self._closed = threading.Lock(), False
        self._loop = asyncio.new_event_loop()  # of its own, since a notebook's is already running
        self._thread = threading.Thread(target=self._loop.run_forever, name="servers", daemon=True)
        self._thread.start()

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_up]

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._lock:
            if self._closed:
                work.close()
                raise TandemError("The servers have been dismissed.")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def on_all(self, work: Work[Result]) -> dict[Replica, Result | None]:
        """The results of the servers that are still up afterwards."""
        calls = {replica: self.submit(replica.run(work)) for replica in self.up}
        results = {replica: call.result() for replica, call in calls.items()}
        return {replica: result for replica, result in results.items() if replica.is_up}

    def start(self) -> None:
        patience = math.inf if "SLURM_JOB_ID" in os.environ else ATTACH_SECONDS  # a job starts all its parts at once
        calls = {self.submit(replica.come_up(patience)): replica for replica in self.replicas}
        for call in concurrent.futures.as_completed(calls):
            if not call.result():
                raise TandemError(calls[call].report())
            self.submit(calls[call].admit()).result()

    def revive(self) -> None:
        """Admit the servers that have come back. Others are waited for only if there is nothing else to work with."""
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
        return ServersLost("\n".join(["No server is left.", *(replica.report() for replica in self.replicas)]))

    def generate(self, requests: Sequence[Request]) -> list[list[Sample]]:
        call = self.submit(self._share_out(requests))
        try:
            return call.result()
        finally:
            call.cancel()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
        finally:
            processes = [replica.process for replica in self.replicas if replica.process]
            for process in processes:
                process.dismiss()
            for process in processes:
                process.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _share_out(self, requests: Sequence[Request]) -> list[list[Sample]]:
        """Each group goes to the least busy server, and to another if that one fails."""
        waiting, load, results = deque(range(len(requests))), Counter[Replica](), dict[int, list[Sample]]()
        running: dict[asyncio.Task[list[Sample] | None], tuple[Replica, int]] = {}
        most = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 64)  # each request holds a socket
        try:
            while waiting or running:
                while waiting and self.up and len(running) < most:
                    replica = min(self.up, key=lambda replica: load[replica] / replica.description.replicas)
                    if load[replica] >= self.capacity * replica.description.replicas:
                        break
                    index = waiting.popleft()
                    load[replica] += requests[index].samples
                    work = partial(generate, request=requests[index])
                    running[asyncio.create_task(replica.run(work))] = replica, index
                if not running:
                    raise self.lost()
                for task in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                    replica, index = running.pop(task)
                    load[replica] -= requests[index].samples
                    if (samples := task.result()) is None:
                        waiting.appendleft(index)
                    else:
                        results[index] = samples
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        for replica in self.up:
            replica.setbacks = 0
        return [results[index] for index in range(len(requests))]

    async def _wind_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        partings = [replica.engine.part() for replica in self.up if not replica.recipe]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*partings, return_exceptions=True), 5)


async def generate(engine: Engine, request: Request) -> list[Sample]:
    try:
        samples = await engine.generate(request)
    except Refused as refusal:
        if refusal.status >= 500 or refusal.status in (408, 429):
            raise
        raise TandemError(f"The server at {engine.connection.url} {refusal}") from None  # as any other would
    if len(samples) != request.samples:
        raise ServerFailed(f"gave {len(samples)} samples in place of {request.samples}")
    return samples
