"""Node 0 of a cluster: it gathers and checks the other nodes, gives each its work, and tells them when the run ends."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from tandem.errors import InputError, TandemError
from tandem.launch import preflight
from tandem.launch.cluster import checks
from tandem.launch.cluster.membership import Membership
from tandem.launch.cluster.placement import node_counts, place_job, servers_on
from tandem.launch.cluster.roster import Node, NodeServer
from tandem.launch.control import ControlListener, ControlSocket, Message
from tandem.launch.layouts import count
from tandem.launch.preflight import NodeReport
from tandem.launch.watchdog import look_interval
from tandem.system import status
from tandem.system.network import TOKEN_VARIABLE, listen_for_peers
from tandem.types import DeviceAssignment

logger = logging.getLogger(__name__)

PORT_KEY = "tandem/head"  # in the store, the port of the head's control listener
SECONDS_FOR_LATECOMERS = 30  # after a fault is found, so that nodes which are just starting hear of it too
SECONDS_TO_LEAVE = 10


class Head:
    """Directs the other nodes. Once it has gathered them, `config` and `placement` are those of the whole run."""

    def __init__(self, membership: Membership, model_digests: Mapping[str, str]) -> None:
        self.membership = membership
        self.config = membership.config
        self.nodes: dict[int, Node] = {}
        self.training, generating = node_counts(self.config)
        self._size = self.training + generating
        self._report = checks.report_of(self.config, 0, None, model_digests)
        self._name = f"node 0 ({self._report.hostname})"
        self._changed = threading.Condition()
        self._faults: list[str] = []  # that are not in any node's report
        self._marker: str | None = None
        self._servers: dict[int, tuple[DeviceAssignment, ...]] = {}  # by node
        self._is_gathering = True
        self._on_rank: Callable[[int, ControlSocket, str], None] | None = None
        self._ending: Message | None = None

    def gather(self, cleanup: ExitStack) -> None:
        """Wait for every node, check them against each other, and decide who runs where."""
        with preflight.marker_in(Path(str(self.config.run.dir))) as self._marker:
            listener = self._listen(cleanup)
            with status.doing(f"waiting for {count(self._size - 1, 'other node')} at {self.membership.address}"):
                self._wait_for_all(listener)
            self._marker = None
        self._place()

    def start(self, on_rank: Callable[[int, ControlSocket, str], None]) -> None:
        """Have the nodes start their ranks and servers. `on_rank` gets each rank, its socket and its node's name."""
        with self._changed:
            self._on_rank = on_rank
            for node in self.nodes.values():
                if node.has_left and node.rank < self.training:
                    raise TandemError(
                        f"The trainer's {node.name} has left. See its output, and start every node again."
                    )
                self._give_work(node)

    def end(self, error: BaseException | None) -> None:
        """Tell every node that the run has ended, and why. Only the first call counts."""
        if isinstance(error, KeyboardInterrupt):
            error = TandemError(f"It was interrupted by {str(error) or 'SIGINT'}.")
        text = str(error) if isinstance(error, TandemError) else repr(error)
        with self._changed:
            if self._ending is None:
                self._ending = {
                    "end": True,
                    "error": error and text[:50_000],
                    "is_input": isinstance(error, InputError),
                }
                for node in self.nodes.values():
                    node.control.send(**self._ending)
                self._changed.notify_all()

    def see_off(self) -> None:
        """Wait briefly for the nodes to leave, so that they are free for another run when this process exits."""
        with self._changed:
            self._changed.wait_for(lambda: all(node.has_left for node in self.nodes.values()), SECONDS_TO_LEAVE)
        for node in list(self.nodes.values()):
            node.control.close()

    def _listen(self, cleanup: ExitStack) -> ControlListener:
        from tandem.launch import group

        membership = self.membership
        try:
            if membership.store_is_running:
                self._store = group.join_store(membership.host, membership.port)
            else:
                self._store = group.host_store(listen_for_peers(membership.host, membership.port))
            cleanup.callback(delattr, self, "_store")  # which frees its port
            listener = cleanup.enter_context(closing(ControlListener(membership.host, membership.token, self._admit)))
        except OSError as error:
            raise InputError(
                f"cluster.head: node 0 cannot listen on {membership.address}: {error.strerror}. It must be an address "
                "of the machine whose cluster.node_rank is 0, with a port that is free."
            ) from None
        self._store.set(PORT_KEY, str(listener.port))
        threading.Thread(target=self._show_signs_of_life, name="head", daemon=True).start()
        return listener

    def _wait_for_all(self, listener: ControlListener) -> None:
        started = time.monotonic()
        deadline = started + self.config.cluster.join_timeout
        with self._changed:
            while (missing := self._missing()) and (left := deadline - time.monotonic()) > 0:
                if self._all_faults():
                    deadline = min(deadline, time.monotonic() + SECONDS_FOR_LATECOMERS)
                self._changed.wait(min(left, 1))
            self._is_gathering = False
            found = self._all_faults()
        if missing:
            which = f"node{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
            absence = (
                f"{which} of {self._size} did not join within {time.monotonic() - started:.0f} s. Run the same command "
                f"there, with its own cluster.node_rank, and check that it can reach {self.membership.address}; or "
                "raise cluster.join_timeout."
            )
            if listener.last_refused:
                absence += f" A caller at {listener.last_refused} was refused, as it has another {TOKEN_VARIABLE}."
            if not found:
                raise TandemError(absence[0].upper() + absence[1:])
            found.append(absence)
        if found:
            raise preflight.refusal(found)

    def _missing(self) -> list[int]:
        return [rank for rank in range(1, self._size) if rank not in self.nodes or self.nodes[rank].has_left]

    def _all_faults(self) -> list[str]:
        present = {node.name: node.report for _, node in sorted(self.nodes.items()) if not node.has_left}
        return self._faults + preflight.faults({self._name: self._report} | present)

    def _place(self) -> None:
        names = [self._name, *(self.nodes[rank].name for rank in range(1, self._size))]
        reports = [self._report, *(self.nodes[rank].report for rank in range(1, self._size))]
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
        for rank in range(self.training, self._size):
            self._servers[rank] = servers_on(plan.config, reports[rank].hardware)
        remote = tuple(
            NodeServer(self.nodes, self.config, rank, index)
            for rank, own in self._servers.items()
            for index in range(len(own))
        )
        self.placement = replace(plan.placement, urls=(), remote=remote) if remote else plan.placement
        for rank, (name, report) in enumerate(zip(names, reports, strict=True)):
            work = count(len(self._servers[rank]), "server") if rank in self._servers else count(plan.ranks, "rank")
            logger.warning(f"{name} has {report.devices}, and runs {work}.")
        logger.warning(f"Every node has {', '.join(map(' '.join, self._report.versions.items()))}.")

    def _admit(self, control: ControlSocket, greeting: Message) -> None:
        """Take a connection whose other end knows the token: one of a node's ranks, or a node."""
        if "rank" in greeting and self._on_rank:
            owner = self.nodes[greeting["node"]]
            with self._changed:
                owner.ranks_connected += 1
            self._on_rank(greeting["rank"], control, owner.name)
            return
        node = self._examine(control, greeting["node"])
        if node and self._register(node):
            self._listen_to(node)
        control.close()

    def _examine(self, control: ControlSocket, rank: int) -> Node | None:
        from tandem.launch import group

        control.send(marker=self._marker)
        answer = control.receive()
        if not answer:
            return None
        node = Node(rank, control, NodeReport(**answer["report"]))
        try:
            # The node holds the store, so that a connection towards it is tried too.
            store = group.join_store(control.peer_address, answer["port"], checks.COLLECTIVE_TIMEOUT)
            checks.add_up_in_pair(store, 0, control.own_address)
        except RuntimeError as error:
            node.report.problems.append(
                f"failed a small collective with the head ({str(error).splitlines()[0]:.300}). Open every TCP port "
                "between the machines, in both directions."
            )
        return node

    def _register(self, node: Node) -> bool:
        """Count the node in, or tell it why not. Once the run has begun, only a generator node may come back."""
        with self._changed:
            earlier = self.nodes.get(node.rank)
            if self._ending or not (self._is_gathering or node.rank in self._servers):
                node.control.send(busy=True)
                return False
            if self._is_gathering and earlier and not earlier.has_left:
                twice = f"{earlier.name} and {node.name} have the same cluster.node_rank. Give each its own."
                self._faults.append(twice)
                node.control.send(end=True, error=twice, is_input=True)
                return False
            if earlier and not self._is_gathering:
                if found := self._faults_of_returning(node, earlier):
                    logger.warning(f"A generator node was turned away: {' '.join(found)}")
                    node.control.send(end=True, error=str(preflight.refusal(found)), is_input=True)
                    return False
                earlier.control.send(end=True, error=f"Its place is taken by {node.name}.", is_input=False)
                logger.warning(f"The generator's {node.name} is back.")
            self.nodes[node.rank] = node
            if self._on_rank:
                self._give_work(node)
            self._changed.notify_all()
            return True

    def _faults_of_returning(self, node: Node, earlier: Node) -> list[str]:
        found = preflight.faults({self._name: self._report, node.name: node.report})
        if len(node.report.gpus) < len(earlier.report.gpus):
            found.append(f"{node.name} has {node.report.devices}, and had {earlier.report.devices}.")
        return found

    def _give_work(self, node: Node) -> None:
        if node.rank < self.training:
            node.control.send(ranks=self.ranks_per_node)
        else:
            node.control.send(servers=[asdict(server) for server in self._servers[node.rank]])

    def _listen_to(self, node: Node) -> None:
        while message := node.control.receive():
            node.since = time.monotonic()
            if "url" in message:
                node.urls[message["server"]] = message["url"]
            elif "failure" in message:
                node.failures[message["server"]] = message["failure"]
            elif "stop" in message and not self._ending:
                logger.warning(f"The trainer's {node.name} got {message['stop']}, so the run stops.")
                os.kill(os.getpid(), signal.SIGTERM)
        with self._changed:
            node.since = time.monotonic()
            node.has_left = True
            if node.rank in self._servers and self.nodes[node.rank] is node and not self._ending:
                logger.warning(f"The generator's {node.name} has left. Run its command again to bring it back.")
            if self._on_rank and node.rank < self.training and node.ranks_connected < self.ranks_per_node:
                # A rank that will never connect gets the dead socket, so that it is reported as any lost rank is.
                self._on_rank(node.rank * self.ranks_per_node + node.ranks_connected, node.control, node.name)
            self._changed.notify_all()

    def _show_signs_of_life(self) -> None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._ending, look_interval(self.config.cluster.rank_timeout)):
                for node in self.nodes.values():
                    node.control.send(alive=True)
