"""The generator that is a pool of servers."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tandem.config.files import dump_config
from tandem.config.locations import check_model
from tandem.config.schema import Config, RunConfig
from tandem.errors import InputError, TandemError
from tandem.model.loading import is_quantized_checkpoint
from tandem.servers.clients.base import ServerClient, Version
from tandem.servers.clients.builtin import BuiltinClient
from tandem.servers.clients.commands import Command, builtin_command, engine_command
from tandem.servers.clients.connection import Connection
from tandem.servers.clients.sglang import SglangClient
from tandem.servers.clients.vllm import VllmClient
from tandem.servers.context import needed_context, warn_of_short_contexts
from tandem.servers.fleet import Fleet
from tandem.servers.probe import Probe
from tandem.servers.process import LocalServer, ManagedServer
from tandem.servers.replica import Replica
from tandem.servers.weights.adapters import as_served
from tandem.servers.weights.broadcast import Broadcast
from tandem.servers.weights.choice import choose_transport
from tandem.servers.weights.weights import Disk
from tandem.system import status
from tandem.system.network import LOOPBACK, given_token
from tandem.system.storage import write_text
from tandem.trainer.learner import Learner
from tandem.types import DeviceAssignment, EngineCounts, Metrics, Placement, Request, Turn

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

CLIENTS: dict[str, type[ServerClient]] = {"builtin": BuiltinClient, "vllm": VllmClient, "sglang": SglangClient}


class ServerPool:
    """The `Generator` that samples on servers. It starts or finds them, and sends them each version of the weights."""

    @status.doing("waiting for the servers")
    def __init__(
        self, config: Config, placement: Placement, learner: Learner, folder: Path, *, episodes: bool = False
    ) -> None:
        """`episodes` says that agents, tools or environments make the requests."""
        self.config = as_served(config, learner.policy.sharded.skeleton)
        self._context = needed_context(config, learner.policy.context, episodes=episodes)
        self.learner = learner
        self.folder = folder
        self._placement = placement
        self.overlaps = placement.generation != "shared"
        self._sleeps = not self.overlaps and bool(placement.trainer.devices)
        self._is_asleep = False
        self._trainer_id = secrets.token_hex(4)
        self._has_published = False
        self.has_spare_server = False
        self.stop_ids = learner.stops.token_ids
        self.version = 0
        self._probe = Probe(config, learner)
        self._token = given_token() if placement.urls else secrets.token_hex(32)
        folder.mkdir(parents=True, exist_ok=True)
        sources = placement.urls or self._managed_servers(placement)
        # Twice a batch, so that a server never waits for us when a sample ends.
        self.fleet = Fleet([Replica(source, self._connect) for source in sources], 2 * config.generator.max_batch_size)
        try:
            if self._sleeps:
                learner.release_memory()
            self.fleet.start()
            warn_of_short_contexts(config, self._context, self.fleet.replicas)
            self.transport = choose_transport(self.config, placement, learner, self.fleet, folder / "weights")
        except BaseException:
            self.fleet.close()
            raise

    def publish(self, version: int) -> Metrics:
        self._wake()
        self.version = version
        self.fleet.forget_groups()
        is_adapter = isinstance(self.transport, Disk) and self.transport.is_adapter
        for _ in range(2):  # an update may be the first to find that the last server has died
            self.fleet.revive()
            gap = self._update(Version(version, self._trainer_id, is_adapter)) if self.fleet.up else None
            if not self._has_published and (failed := [each for each in self.fleet.replicas if not each.is_up]):
                if not (isinstance(self.transport, Broadcast) and self.config.generator.weight_sync == "auto"):
                    raise TandemError(failed[0].report())  # more likely a mistake than an accident
                self._stop_broadcasting()
                continue
            if self.fleet.up:
                self._has_published = True
                self.has_spare_server = len(self.fleet.up) > 1
                return {"logprob_gap/probe": gap, "servers": len(self.fleet.up)}
        raise self.fleet.lost()

    async def generate(self, request: Request) -> list[Turn]:
        samples = await asyncio.wrap_future(self.fleet.submit(self.fleet.generate(request)))
        status.count_tokens("generating", sum(len(sample.ids) for sample in samples))
        return samples

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        done = self.fleet.submit(work)
        try:
            result = done.result()
        finally:
            done.cancel()
        for replica in self.fleet.up:
            replica.setbacks = 0
        return result

    def take_counts(self) -> EngineCounts | None:
        counts = [counts for replica in self.fleet.up if (counts := replica.client.take_counts())]
        return EngineCounts.side_by_side(counts) if counts else None

    def sleep(self) -> None:
        if self._sleeps and not self._is_asleep:
            self.fleet.on_all(lambda client: client.sleep())
            self._is_asleep = True

    def close(self) -> None:
        try:
            self.fleet.close()
        finally:
            self.transport.close()

    def _stop_broadcasting(self) -> None:
        """Take the way that needs no process group, and wait for the servers on which the first broadcast failed."""
        way = "http" if self.config.generator.spec.takes_uploads else "disk"
        logger.warning(f'The first broadcast failed, so the run goes on with generator.weight_sync = "{way}".')
        self.transport.close()
        self.fleet.start()
        generator = self.config.generator.model_copy(update={"weight_sync": way})
        self.config = self.config.model_copy(update={"generator": generator})
        self.transport = choose_transport(
            self.config, self._placement, self.learner, self.fleet, self.folder / "weights"
        )

    def _wake(self) -> None:
        if self._is_asleep:
            self.learner.release_memory()
            self.fleet.on_all(lambda client: client.wake())
            self._is_asleep = False

    @status.doing("sending the weights")
    def _update(self, version: Version) -> float | None:
        for replica in self.fleet.up:
            replica.client.version = version
        self.fleet.on_all(lambda client: client.begin_update())
        self.transport.send(version)
        self.fleet.on_all(lambda client: client.end_update())
        return self._probe.check(self.fleet)

    def _connect(self, url: str) -> ServerClient:
        connection = Connection(url, self._token, self.config.generator.timeout)
        return CLIENTS[self.config.generator.engine](connection, self.learner.stops)

    def _managed_servers(self, placement: Placement) -> list[ManagedServer]:
        """Write the config on which the servers run, here or on generator nodes, and make one for each place."""
        ours = self.config
        file = self.folder / "config.toml"
        run = RunConfig(seed=ours.run.seed)
        generator = ours.generator
        if not generator.spec.native:
            generator = generator.model_copy(update={"max_context_tokens": self._context})
        config = Config(
            model=ours.model, lora=ours.lora, teacher=ours.teacher, rollout=ours.rollout, generator=generator, run=run
        )
        try:
            check_model("model.name", config.model.name, config.model.revision)
            # vLLM and SGLang would hold such a checkpoint quantized, and could not take the trainer's weights.
            needs_a_copy = not generator.spec.native and is_quantized_checkpoint(config.model)
        except InputError:  # the model came from Python, and was never saved
            needs_a_copy = True
        if needs_a_copy:
            config = config.with_model(name=str(self.folder / "model"), revision="main")
            self.learner.save_model(self.folder / "model")
        write_text(file, dump_config(config), private=True)

        def command(assignment: DeviceAssignment, port: int) -> Command:
            if config.generator.spec.native:
                return builtin_command(config, file, assignment, port)
            return engine_command(config, assignment, LOOPBACK, port, sleeps=self._sleeps)

        assert self._token is not None
        servers: list[ManagedServer] = [on_node(file, self._token) for on_node in placement.remote]
        for index, assignment in enumerate(placement.servers):
            servers.append(LocalServer(partial(command, assignment), self._token, self.folder / f"server-{index}.log"))
        return servers
