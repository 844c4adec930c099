"""Runs the servers of a generator node, and keeps the head told of where each one is."""

import logging
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from tandem.config.files import dump_config
from tandem.config.schema import Config
from tandem.launch import preflight
from tandem.launch.control import ControlSocket
from tandem.servers.clients.commands import builtin_command
from tandem.servers.process import PORTS_TO_TRY, ServerProcess
from tandem.system import network
from tandem.types import DeviceAssignment

logger = logging.getLogger(__name__)


@dataclass
class Server:
    """One `tandem serve`."""

    process: ServerProcess
    url: str
    log: Path
    attempt: int
    is_ready: bool = False


class NodeServers:
    """Starts a server for each assignment. One that dies is started again, unless it had never been ready."""

    def __init__(self, config: Config, rank: int, assignments: Sequence[DeviceAssignment], head: ControlSocket) -> None:
        self._config = config
        self._assignments = assignments
        self._head = head
        self._logs = Path(str(config.run.dir)) / ("slurm" if config.slurm else "servers")
        self._name = preflight.hostname() if config.slurm else f"node{rank}"
        self._http = httpx.Client(timeout=5, trust_env=False)  # not through the site's proxy
        self._scratch = tempfile.TemporaryDirectory()
        self._file = Path(self._scratch.name) / "config.toml"
        self._file.write_text(dump_config(config), encoding="utf-8")
        self._logs.mkdir(parents=True, exist_ok=True)
        self._servers = {index: self._start(index) for index in range(len(assignments))}

    def tend(self) -> None:
        """Look at each server once, and act on what has changed."""
        for index, server in list(self._servers.items()):
            if server.process.has_ended():
                self._replace(index, server)
            elif not server.is_ready and self._is_healthy(server):
                server.is_ready = True
                self._head.send(server=index, url=server.url)

    def close(self) -> None:
        """End every server."""
        for server in self._servers.values():
            server.process.dismiss()
        for server in self._servers.values():
            server.process.close()
        self._http.close()
        self._scratch.cleanup()

    def _start(self, index: int, attempt: int = 1) -> Server:
        config = self._config.model_copy(deep=True)
        address = self._head.own_address
        port = network.free_port(address)
        if not config.generator.spec.native:
            config.generator.python = sys.executable  # for `tandem serve`, which reads the engine's from the file
        command = builtin_command(config, self._file, self._assignments[index], port)
        command = replace(command, words=[*command.words, f"--host={address}"])
        log = self._logs / f"server-{self._name}-{index}.log"
        url = network.url_of(address, port)
        logger.warning(f"Starting a server at {url}. Its log is {log}.")
        return Server(ServerProcess(command, network.given_token(), log), url, log, attempt)

    def _replace(self, index: int, server: Server) -> None:
        last_words = server.process.last_words()
        failure = f"has ended. The end of {server.log}:\n{last_words}"
        server.process.close()
        logger.warning(f"The server at {server.url} {failure}")
        lost_its_port = "address already in use" in last_words.lower() and server.attempt < PORTS_TO_TRY
        if server.is_ready or lost_its_port:
            self._head.send(server=index, url=None)
            self._servers[index] = self._start(index, 1 if server.is_ready else server.attempt + 1)
        else:
            self._head.send(server=index, failure=failure)
            del self._servers[index]

    def _is_healthy(self, server: Server) -> bool:
        try:
            return self._http.get(f"{server.url}/health").status_code == 200
        except httpx.HTTPError:
            return False
