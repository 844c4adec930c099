"""Puts a run on hardware, present or not."""

import math
from dataclasses import dataclass, replace

from tandem.config.cluster import SlurmConfig
from tandem.config.schema import Config
from tandem.launch import devices
from tandem.launch.hardware import Hardware, described_node, listed_gpus
from tandem.launch.slurm.nodes import JobPlacement, place_job
from tandem.model.sharding.limits import check_tensor_degree
from tandem.plan.memory import Estimate, Memory
from tandem.plan.shape import ModelShape


@dataclass(frozen=True)
class Role:
    """The trainer's or the generator's processes. The counts are those of each of its nodes."""

    name: str
    nodes: range
    processes: int
    gpus: tuple[str, ...]
    threads: int | None
    memory: Memory  # of each process


@dataclass(frozen=True)
class Plan:
    """Where a run's processes would go, and the memory of each."""

    config: Config  # with its layout filled in; with [slurm] if it takes several nodes
    node: Hardware
    nodes: int
    generation: str
    servers: int
    roles: list[Role]

    @property
    def needed(self) -> float:
        """The most bytes on any GPU, or on any machine without them."""
        if self.node.gpus:
            # vLLM and SGLang may get a fixed part of a GPU, as of one that they share. Their weights must fit in it.
            shared = self.generation == "shared"
            fraction = self.config.generator.reserved_fraction(shared=shared) if self.servers else None
            engine = self.roles[-1].memory
            needs = engine.generator + (0 if shared else engine.lasting)
            return max(needs / fraction if fraction else 0, *(role.memory.peak for role in self.roles))
        return max(
            sum(role.processes * role.memory.peak for role in self.roles if node in role.nodes)
            for node in range(self.nodes)
        )

    @property
    def fits(self) -> bool | None:
        """Whether the run fits in memory. None if the memory is not known."""
        return None if self.node.memory is None else self.needed <= self.node.memory


def planned_node(config: Config, here: Hardware) -> Hardware:
    """Return the hardware that `[cluster]` describes or, where it is silent and there is no `[slurm]`, this machine."""
    described = described_node(config.cluster)
    wanted = config.cluster.gpus_per_node
    if config.slurm:
        return described
    gpus = here.gpus or listed_gpus() or ()  # taken at its word, so that a mapping can be tried anywhere
    if wanted is not None and wanted != len(gpus):
        gpus = described.gpus
    return Hardware(gpus, here.cores, described.memory or (here.memory if bool(gpus) == bool(here.gpus) else None))


def arrange(config: Config, node: Hardware, shape: ModelShape) -> Plan:
    """Place a run on nodes like this one, and estimate its memory. Raises InputError for a layout that cannot run."""
    nodes = config.cluster.nodes or 1
    if nodes > 1 and not config.slurm:
        config = _as_a_job(config, node, nodes)
    if slurm := config.slurm:
        found = place_job(config, node)
        training = slurm.trainer_nodes
        generating = slurm.generator_nodes
    else:
        ranks = config.trainer.parallel.processes
        training = 1
        generating = 0
        found = JobPlacement(config, ranks, devices.divide(config, node, ranks, tuple(config.generator.urls)), ())
    config = found.config
    placement = found.placement
    tensor = config.generator.parallel.tensor
    check_tensor_degree(
        "trainer.parallel.tensor", config.trainer.parallel.tensor, config.model.name, shape.architecture
    )
    if config.generator.spec.native:
        check_tensor_degree("generator.parallel.tensor", tensor, config.model.name, shape.architecture)

    estimate = Estimate(config, shape, node)
    assignment = placement.trainer
    shares_devices = placement.generation == "shared" and (bool(node.gpus) or not placement.servers)
    roles = [
        Role(
            "trainer",
            range(training),
            found.ranks,
            assignment.devices,
            assignment.threads,
            estimate.trainer(shares_devices),
        )
    ]
    assignments, where = (
        (found.servers, range(training, training + generating)) if generating else (placement.servers, range(1))
    )
    servers = len(assignments) * len(where)
    if assignments and not shares_devices:
        gpus = tuple(gpu for assignment in assignments for gpu in assignment.devices)
        roles.append(
            Role("generator", where, len(assignments) * tensor, gpus, assignments[0].threads, estimate.server(servers))
        )
    if node.gpus or config.slurm:  # the cores of absent machines are not known, and beside GPUs hardly matter
        roles = [replace(role, threads=None) for role in roles]
    generation = "separate" if generating else placement.generation
    return Plan(config, node, max(nodes, training + generating), generation, servers, roles)


def _as_a_job(config: Config, node: Hardware, nodes: int) -> Config:
    """Divide `cluster.nodes` into trainer and generator nodes, as `[slurm]` would."""
    devices.check_agreement(config)
    job = config.model_copy(deep=True)
    each = max(1, len(node.gpus))
    cluster = job.cluster
    generator = job.generator
    layout = job.trainer.parallel
    generating = 0
    if cluster.generator_fraction:
        generating = devices.share_of(cluster.generator_fraction, nodes)
    elif generator.placement == "separate" and not cluster.generator_devices:
        generating = min(nodes - 1, math.ceil(generator.parallel.replicas * generator.parallel.tensor / each))
    training = nodes - generating
    if layout.replicas * layout.shard > 1 and not cluster.generator_devices:
        training = min(training, math.ceil(layout.processes / each))
        if generator.placement == "auto" and not (generating or generator.urls):
            generating = nodes - training
    cluster.nodes = cluster.generator_fraction = None
    job.slurm = SlurmConfig(trainer_nodes=training, generator_nodes=generating)
    return job
