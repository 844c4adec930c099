"""The other nodes and their servers, as the head sees them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.config.schema import Config
from tandem.launch.control import ControlSocket
from tandem.launch.preflight import NodeReport
from tandem.system import interrupts
from tandem.types import ServersLost


@dataclass(eq=False)
class Node:
    """What the head knows of another node, for as long as one connection to it lasts."""

    rank: int
    control: ControlSocket
    report: NodeReport
    has_left: bool = False
    ranks_connected: int = 0
    since: float = field(default_factory=time.monotonic)  # it last said anything, or left
    urls: dict[int, str | None] = field(default_factory=dict)  # of its servers that are ready, by their index
    failures: dict[int, str] = field(default_factory=dict)  # of those that it has given up

    @property
    def name(self) -> str:
        """Its rank, name and address."""
        return f"node {self.rank} ({self.report.hostname}, {self.control.peer_address})"


@dataclass(frozen=True)
class NodeServer:
    """A `RemoteServer` on a generator node. Its URL changes whenever it, or its node, is started again."""

    nodes: Mapping[int, Node]  # the head's own, in which a node that returns replaces the one that left
    config: Config
    rank: int
    index: int

    @property
    def name(self) -> str:
        """That of its node."""
        return self.nodes[self.rank].name

    def locate(self) -> str | None:
        """Return its URL, or None while it is worth waiting for."""
        node = self.nodes[self.rank]
        config = self.config
        if not node.has_left and (url := node.urls.get(self.index)):
            return url
        waited = time.monotonic() - node.since
        if self.index in node.failures:
            raise ServersLost(node.failures[self.index])
        if node.has_left and (waited > config.cluster.join_timeout or interrupts.has_come()):
            raise ServersLost(
                f"is gone with its node, which has not come back in {waited:.0f} s (cluster.join_timeout)."
            )
        if waited > config.generator.timeout or interrupts.has_come():
            raise ServersLost(f"was not ready after {waited:.0f} s (generator.timeout).")
        return None
