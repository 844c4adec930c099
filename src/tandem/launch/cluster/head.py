"""Node 0 of a cluster: it gathers and checks the other nodes, gives each its work, and tells them when the run ends."""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from tandem.errors import InputError, TandemError
from tandem.launch import joining, preflight
from tandem.launch.cluster.membership import Membership
from tandem.launch.cluster.placement import node_counts, place_job, servers_on
from tandem.launch.cluster.servers import NodeServer
from tandem.launch.control import ControlListener, ControlSocket, Message
from tandem.launch.joining import Peer
from tandem.launch.layouts import count
from tandem.launch.watchdog import heartbeat_interval
from tandem.ranks.failures import pack_error
from tandem.system import status

logger = logging.getLogger(__name__)

SECONDS_TO_LEAVE = 10


class Head:
    """Directs the other nodes. Once it has gathered them, `config` and `placement` are those of the whole run."""

    def __init__(self, membership: Membership, model_digests: Mapping[str, str]) -> None:
        self.membership = membership
        self.config = membership.config
        self.nodes: dict[int, Peer] = {}
        self.training, generating = node_counts(self.config)
        self._size = self.training + generating
        self._report = membership.inspect(None, model_digests)
        self._server_states: dict[str, Message] = {}  # the latest message about each start of a server
        self._ranks_connected = Counter[int]()  # by node
        self._on_rank: Callable[[int, ControlSocket, str], None] | None = None
        self._has_ended = threading.Event()
        self._lock = threading.Lock()

    def gather(self, cleanup: contextlib.ExitStack) -> None:
        """Wait for every node, check them against each other, and decide who runs where."""
        address = self.membership.address
        timeout = self.config.cluster.join_timeout
        absence = (
            f"Node {{}} of {self._size} did not join within {timeout:g} s. Run the same command there, with its own "
            f"cluster.node_rank, and check that it can reach {address}; or raise cluster.join_timeout."
        )
        threading.Thread(target=self._send_heartbeats, name="head", daemon=True).start()
        with preflight.marker_in(Path(str(self.config.run.dir))) as marker:
            listener = cleanup.enter_context(contextlib.closing(self._listen(marker)))
            with status.doing(f"waiting for {count(self._size - 1, 'other node')} at {address}"):
                joining.gather(listener, self.nodes, self._size, self._report, timeout, absence)
            listener.marker = None
        for node in self.nodes.values():
            threading.Thread(target=self._listen_to, args=(node,), daemon=True).start()
        self._place()
        threading.Thread(target=self._admit_arrivals, args=(listener,), daemon=True).start()

    def start(self, on_rank: Callable[[int, ControlSocket, str], None]) -> None:
        """Have the trainer nodes start their ranks. `on_rank` gets each rank, its socket and its node's name."""
        self._on_rank = on_rank
        for node in (self.nodes[rank] for rank in range(1, self.training)):
            if node.control.closed_at:
                raise TandemError(f"The trainer's {node.name} has left. See its output, and start every node again.")
            node.control.send(ranks=self.ranks_per_node)

    def end(self, error: BaseException | None) -> None:
        """Tell every node that the run has ended, and why. Only the first call counts."""
        if isinstance(error, KeyboardInterrupt):
            error = TandemError(f"It was interrupted by {str(error) or 'SIGINT'}.")
        with self._lock:
            if not self._has_ended.is_set():
                self._has_ended.set()
                for node in self.nodes.values():
                    node.control.send(end=error and pack_error(error))

    def wait_for_nodes_to_leave(self) -> None:
        """Wait briefly for the nodes to leave, so that they are free for another run when this process exits."""
        deadline = time.monotonic() + SECONDS_TO_LEAVE
        for node in list(self.nodes.values()):
            while not node.control.has_hung_up() and time.monotonic() < deadline:
                time.sleep(0.05)
            node.control.close()

    def _listen(self, marker: str | None) -> ControlListener:
        membership = self.membership
        try:
            listener = ControlListener(membership.host, 0 if membership.launcher else membership.port, marker)
        except OSError as error:
            raise InputError(
                f"cluster.head: node 0 cannot listen on {membership.address}: {error.strerror}. It must be an address "
                "of the machine whose cluster.node_rank is 0, with a port that is free."
            ) from None
        if membership.launcher:
            from tandem.launch import group

            group.publish_port(membership.launcher, listener.port)
        return listener

    def _place(self) -> None:
        reports = [self._report, *(self.nodes[rank].report for rank in range(1, self._size))]
        names = [self._report.head_name, *(self.nodes[rank].name for rank in range(1, self._size))]
        gpus = [len(report.gpus) for report in reports[: self.training]]
        fewest = gpus.index(min(gpus))
        most = gpus.index(max(gpus))
        if fewest != most and not self.config.cluster.gpus_per_node:
            unequal = (
                f"{names[fewest]} has {reports[fewest].devices}, and {names[most]} has {reports[most].devices}. Check "
                f"`nvidia-smi` there, or set cluster.gpus_per_node = {min(gpus)} to train on that many of each node's."
            )
            raise preflight.refusal([unequal])
        hardware = self._report.hardware
        plan = place_job(self.config, replace(hardware, gpus=hardware.gpus[: min(gpus)]))
        self.config = plan.config
        self.ranks_per_node = plan.ranks
        servers = {rank: servers_on(plan.config, reports[rank].hardware) for rank in range(self.training, self._size)}
        patience = 0 if self.config.slurm else self.config.cluster.join_timeout  # nobody starts a job's node again
        remote = tuple(
            partial(NodeServer, self.nodes, self._server_states, rank, index, assignment, patience)
            for rank, assignments in servers.items()
            for index, assignment in enumerate(assignments)
        )
        self.placement = replace(plan.placement, urls=(), remote=remote) if remote else plan.placement
        for rank, (name, report) in enumerate(zip(names, reports, strict=True)):
            work = count(len(servers[rank]), "server") if rank in servers else count(plan.ranks, "rank")
            logger.warning(f"{name} has {report.devices}, and runs {work}.")
        logger.warning(f"Every node has {', '.join(map(' '.join, self._report.versions.items()))}.")

    def _admit_arrivals(self, listener: ControlListener) -> None:
        """Accept connections during the run: only the trainer nodes' ranks, and generator nodes that come back."""
        while not listener.is_closed:
            with contextlib.suppress(queue.Empty):
                control, greeting = listener.arrivals.get(timeout=1)
                with self._lock:
                    rank = greeting["node"]
                    if "rank" in greeting and self._on_rank:
                        self._ranks_connected[rank] += 1
                        self._on_rank(greeting["rank"], control, self.nodes[rank].name)
                    elif self.training <= rank < self._size and not self._has_ended.is_set():
                        self._readmit(Peer.of(control, greeting))
                    else:
                        control.close()

    def _readmit(self, node: Peer) -> None:
        earlier = self.nodes[node.node]
        found = preflight.faults({self._report.head_name: self._report, node.name: node.report})
        if len(node.report.gpus) < len(earlier.report.gpus):
            found.append(f"{node.name} has {node.report.devices}, and had {earlier.report.devices}.")
        if found:
            logger.warning(f"A generator node was turned away: {' '.join(found)}")
            joining.reject(node.control, preflight.refusal(found))
            return
        self.nodes[node.node] = node
        joining.reject(earlier.control, TandemError(f"Its place is taken by {node.name}."))
        logger.warning(f"The generator's {node.name} is back.")
        threading.Thread(target=self._listen_to, args=(node,), daemon=True).start()

    def _listen_to(self, node: Peer) -> None:
        while message := node.control.receive():
            if "start" in message:
                self._server_states[message["start"]] = message
            elif not self._has_ended.is_set():
                logger.warning(f"The trainer's {node.name} got {message['stop']}, so the run stops.")
                os.kill(os.getpid(), signal.SIGTERM)
        if self._has_ended.is_set() or self.nodes[node.node] is not node:
            return
        if node.node >= self.training:
            logger.warning(f"The generator's {node.name} has left. Run its command again to bring it back.")
        elif self._on_rank and (connected := self._ranks_connected[node.node]) < self.ranks_per_node:
            # A rank that will never connect gets the dead socket, so that it is reported as any lost rank is.
            self._on_rank(node.node * self.ranks_per_node + connected, node.control, node.name)

    def _send_heartbeats(self) -> None:
        while not self._has_ended.wait(heartbeat_interval(self.config.cluster.rank_timeout)):
            for node in list(self.nodes.values()):
                node.control.send(alive=True)
