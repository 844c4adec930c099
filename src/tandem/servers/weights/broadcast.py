"""Weights over `torch.distributed`. Each server has a group of its own, so the death of one leaves the others whole."""

import concurrent.futures
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from tandem.servers.clients.base import ServerClient, Version
from tandem.servers.fleet import Fleet
from tandem.servers.replica import Replica
from tandem.servers.standalone.tandem_transfer import JOIN_TIMEOUT, address_towards, form_group, try_broadcast
from tandem.servers.weights.weights import WeightBuckets
from tandem.system import network

ADVICE = (
    "A broadcast needs open ports in both directions, and between GPUs it may need NCCL_P2P_DISABLE=1. See "
    "generator.weight_sync for other ways"
)
SECONDS_TO_EXPLAIN = 2  # for a server to say why it broke off a broadcast


class Link:
    """The trainer's end of one server's process group.

    Making it and ending it can both block, so they happen on a thread.
    """

    def __init__(self, url: str, size: int, backend: str, seconds: float, trial: bool) -> None:
        address = address_towards(urlsplit(url).hostname or "")
        listener = network.listen(address)  # left to itself, the store would listen on every address
        port = listener.getsockname()[1]
        name = f"tandem-{secrets.token_hex(4)}"
        self.invitation = {"host": address, "port": port, "name": name}
        self.invitation |= {"size": size, "backend": backend, "seconds": seconds, "trial": trial}
        store = dist.TCPStore(
            address, port, None, True, JOIN_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        self.group: Any = None
        self.error: str | None = None  # as text, since a traceback would keep the group alive
        self.ended = threading.Event()

        def hold() -> None:
            try:
                group = form_group(store, name, 0, size, backend, address, seconds)
                if trial:
                    try_broadcast(group, device, seconds)
                self.group = group
            except RuntimeError as error:
                self.error = str(error)
                return
            self.ended.wait()
            self.group.abort()
            self.group = None

        self.thread = threading.Thread(target=hold, name="weight group", daemon=True)
        self.thread.start()


class Broadcast:
    """Sends weights over `torch.distributed`, a bucket at a time."""

    def __init__(self, fleet: Fleet, weights: WeightBuckets, backend: str, seconds: float) -> None:
        self.fleet = fleet
        self.weights = weights
        self.backend = backend
        self.seconds = seconds
        self._links: dict[ServerClient, Link] = {}

    def send(self, version: Version) -> None:
        """Broadcast the weights to every server that is up. A new server joins a group first."""
        fleet = self.fleet
        weights = self.weights
        for client in set(self._links) - {replica.client for replica in fleet.up}:
            self._links.pop(client).ended.set()
        for replica in fleet.up:
            if replica.client not in self._links:
                self._join(replica)
        calls = {
            replica: fleet.submit(replica.run(lambda client: client.receive(weights.shapes, weights.dtype)))
            for replica in fleet.up
        }
        for bucket in weights.buckets("cuda" if self.backend == "nccl" else "cpu"):
            sending = {}
            for replica in fleet.up:
                with self._guarded(replica, calls[replica]) as group:
                    sending[replica] = [group.broadcast(weight, 0) for weight in bucket.values()]
            for replica, works in sending.items():
                with self._guarded(replica, calls[replica]):
                    for work in works:
                        if _wait(replica, calls[replica], work.is_completed):
                            work.wait()
                works.clear()
        for call in calls.values():
            call.result()

    def close(self) -> None:
        """End every group."""
        for link in self._links.values():
            link.ended.set()
        while self._links:
            self._links.popitem()[1].thread.join(2)

    @contextmanager
    def _guarded(self, replica: Replica, call: Future[Any]) -> Iterator[Any]:
        """Yield the server's group. If that breaks the server fails, unless its answer to `call` ends the run."""
        link = self._links[replica.client]
        try:
            yield link.group
        except RuntimeError as error:
            concurrent.futures.wait([call], SECONDS_TO_EXPLAIN)
            _raise_if_failed(call)
            self._fail(replica, f"broke off a broadcast: {error}")
        if not replica.is_up:  # or NCCL would keep the GPU busy waiting for it
            link.ended.set()

    def _join(self, replica: Replica) -> None:
        size = 1 + replica.description.workers
        link = Link(replica.url, size, self.backend, self.seconds, replica.client.TAKES_TRIAL)
        self._links[replica.client] = link
        call = self.fleet.submit(replica.run(lambda client: client.join_group(link.invitation)))
        deadline = time.monotonic() + 2 * JOIN_TIMEOUT.total_seconds()  # NCCL may block the link's thread for good
        _wait(replica, call, lambda: bool(link.error or (link.group and call.done()) or time.monotonic() > deadline))
        if replica.is_up and not (link.group and call.done()):
            self._fail(replica, f"did not join the trainer's group: {link.error or 'it timed out'}. {ADVICE}")
        call.result()

    def _fail(self, replica: Replica, reason: str) -> None:
        self.fleet.submit(replica.fail(reason)).result()


def _wait(replica: Replica, call: Future[Any], is_done: Callable[[], bool]) -> bool:
    """Wait until `is_done`. False if the server fails first: a blocking wait would notice that only at its deadline."""
    while replica.is_up and not is_done():
        _raise_if_failed(call)
        time.sleep(0.001)
    return replica.is_up


def _raise_if_failed(call: Future[Any]) -> None:
    if call.done():
        call.result()
