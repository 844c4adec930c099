"""The servers of generator nodes. The head supervises them as it does its own, and a node only starts and ends them."""

import asyncio
import logging
import secrets
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tandem.config.schema import Config
from tandem.launch import preflight
from tandem.launch.control import ControlSocket, Message
from tandem.launch.joining import Peer
from tandem.servers.clients.commands import Command, builtin_command, interpreter
from tandem.servers.clients.connection import ServerFailed
from tandem.servers.process import LocalServer
from tandem.system import interrupts
from tandem.types import DeviceAssignment, ServersLost

logger = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 60


@dataclass
class NodeServer:
    """A `ManagedServer` on a generator node, as the head sees it."""

    nodes: Mapping[int, Peer]  # the head's own, in which a node that returns replaces the one that left
    states: dict[str, Message]  # the latest message about each start of a server
    rank: int
    index: int
    assignment: DeviceAssignment
    patience: float  # seconds to wait for a node that has left
    config_file: Path
    token: str
    _node: Peer | None = field(default=None, init=False)
    _start: str = field(default="", init=False)

    @property
    def name(self) -> str:
        """The node that the server runs on, for messages."""
        return f"on {self.nodes[self.rank].name}"

    async def start(self) -> str:
        """Tell the node to start the server anew, and return the server's URL."""
        while left_at := (node := self.nodes[self.rank]).control.closed_at:
            if (waited := time.monotonic() - left_at) > self.patience or interrupts.was_signalled():
                raise ServersLost(f"is gone with its node, which has not come back in {waited:.0f} s.")
            await asyncio.sleep(0.25)
        self._node = node
        self._start = secrets.token_hex(8)
        settings = {"file": str(self.config_file), "token": self.token, **vars(self.assignment)}
        node.control.send(server=self.index, start=self._start, **settings)
        deadline = time.monotonic() + SECONDS_TO_ANSWER
        while self._start not in self.states:
            if node.control.closed_at or time.monotonic() > deadline:
                raise ServerFailed("did not start, as its node does not answer.")
            await asyncio.sleep(0.05)
        return str(self.states[self._start]["url"])

    def log_tail(self) -> str | None:
        """Return the end of the server's log if it has ended, and otherwise None."""
        if self._node and self._node.control.closed_at:
            return "    Its node has left."
        return self.states.get(self._start, {}).get("log_tail")

    def dismiss(self) -> None:
        """Tell the node to end the server."""
        if self._node:
            self._node.control.send(server=self.index)

    close = dismiss


class HostedServers:
    """Starts and ends a generator node's servers as the head says, and tells the head of each that ends by itself."""

    def __init__(self, config: Config, rank: int, head: ControlSocket) -> None:
        self._config = config
        self._head = head
        self._logs = Path(str(config.run.dir)) / ("slurm" if config.slurm else "servers")
        self._name = preflight.hostname() if config.slurm else f"node{rank}"
        self._running: dict[int, tuple[LocalServer, Message]] = {}  # each with the message that announced it

    def carry_out(self, order: Message) -> None:
        """End a server, and start it again if the order says so."""
        index = order["server"]
        if index in self._running:
            self._running.pop(index)[0].close()
        if "start" in order:
            self._logs.mkdir(parents=True, exist_ok=True)
            log = self._logs / f"server-{self._name}-{index}.log"
            server = LocalServer(lambda port: self._command(order, port), order["token"], log, self._head.own_address)
            state = {"start": order["start"], "url": server.launch()}
            self._running[index] = server, state
            self._head.send(**state)
            logger.warning(f"Starting a server {server.name}.")

    def report_ends(self) -> None:
        """Tell the head of the servers that have ended."""
        for index, (server, state) in list(self._running.items()):
            if (log_tail := server.log_tail()) is not None:
                logger.warning(f"The server {server.name} has ended:\n{log_tail}")
                self._head.send(**state, log_tail=log_tail)
                self._running.pop(index)[0].close()

    def close(self) -> None:
        """End every server."""
        for server, _ in self._running.values():
            server.dismiss()
        for server, _ in self._running.values():
            server.close()

    def _command(self, order: Message, port: int) -> Command:
        """Build the `tandem serve` command for a server, with the head's config but this node's own interpreter."""
        generator = self._config.generator
        own = self._config.model_copy(deep=True)
        own.generator.python = generator.python if generator.spec.native else sys.executable
        assignment = DeviceAssignment(tuple(order["devices"]), order["threads"])
        command = builtin_command(own, Path(order["file"]), assignment, port)
        flags = [f"--host={self._head.own_address}", f"--generator.python={interpreter(self._config)}"]
        return replace(command, words=[*command.words, *flags])
