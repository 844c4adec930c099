"""Puts a run on hardware, present or not."""

import math
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError
from tandem.launch import devices
from tandem.launch.cluster.placement import JobPlacement, node_counts, place_job
from tandem.launch.hardware import Hardware, described_node, listed_gpus
from tandem.model.gpu_support import as_run_here
from tandem.model.sharding.limits import check_quantized, check_tensor_degree
from tandem.plan.memory import Decoding, Estimate, Memory
from tandem.plan.shape import ModelShape, read_shape

SAFE_SHARE = 0.9  # of the memory
HOST_MEMORY_PER_GPU = 2  # what a machine is taken to have, as a multiple of its GPUs' memory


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

    config: Config  # with its layout filled in, and the nodes that it uses
    node: Hardware
    nodes: int
    generation: str
    servers: int
    roles: list[Role]
    micro_batch_tokens: int
    decoding: Decoding | None  # None for servers that run already
    share_needed: float | None  # of a GPU by vLLM or SGLang, if that is more than `generator.memory_fraction`

    @property
    def needed(self) -> float:
        """The peak in bytes: the most on any GPU, or on any machine without them."""
        if self.node.gpus:
            return max(role.memory.peak for role in self.roles)
        return max(
            sum(role.processes * role.memory.peak for role in self.roles if node in role.nodes)
            for node in range(self.nodes)
        )

    @property
    def fits(self) -> bool | None:
        """Whether the run fits in memory. None if the memory is not known."""
        return None if self.node.memory is None else self.needed <= self.node.memory and not self.share_needed

    @property
    def is_tight(self) -> bool:
        """Whether an error in the estimate could make it run out of memory. A cache that sizes itself cannot."""
        generator = self.config.generator
        if self.node.memory is None:
            return False
        if not self.node.gpus or generator.cache_gb or generator.reserved_fraction(shared=self.generation == "shared"):
            return self.needed > SAFE_SHARE * self.node.memory
        return max(replace(role.memory, kv_cache=0).peak for role in self.roles) > SAFE_SHARE * self.node.memory

    @property
    def idle_gpus(self) -> int:
        """How many GPUs neither train nor generate."""
        return self.nodes * len(self.node.gpus) - sum(len(role.nodes) * len(role.gpus) for role in self.roles)

    @property
    def comfort(self) -> int:
        """0 if it does not fit. 2 if it has memory to spare, uses every GPU and decodes enough at once. Otherwise 1."""
        trainer = self.roles[0]
        host = HOST_MEMORY_PER_GPU * len(self.node.gpus) * (self.node.memory or math.inf)
        if self.fits is False or (self.node.gpus and trainer.processes * trainer.memory.host > host):
            return 0
        return 1 if self.is_tight or self.idle_gpus or (self.decoding and self.decoding.is_cramped) else 2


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
    if config.slurm or nodes > 1 or config.cluster.generator_nodes:
        job = config if config.slurm else _with_node_roles(config, node, nodes)
        return _on_several_machines(config, place_job(job, node), node, shape)
    return _on_one_machine(config, node, shape)


def with_default_layout(config: Config, here: Hardware, *, resumes: bool) -> Config:
    """Fill in a layout that the config leaves open. A run that `resumes` keeps its own, if there are GPUs enough."""
    if resumes and (recorded := _recorded_layout(config)):
        with suppress(InputError):
            kept = config.with_trainer(parallel=recorded)
            devices.divide(kept, here, recorded.processes)
            return kept
    plan = _on_one_machine(as_run_here(config), here, read_shape(config))
    return config.with_trainer(parallel=plan.config.trainer.parallel)


def with_cluster_layout(config: Config, placed: Config, here: Hardware, *, resumes: bool) -> Config:
    """Shard a cluster's run if the replicas with which `placed` fills the GPUs were not asked for, and do not fit."""
    filled = placed.trainer.parallel
    if not here.gpus or filled == config.trainer.parallel:
        return placed
    recorded = _recorded_layout(placed) if resumes else None
    if recorded in _shardings(filled, range(1, filled.replicas + 1)):
        return placed.with_trainer(parallel=recorded)
    node = replace(here, gpus=here.gpus[: placed.cluster.gpus_per_node])
    plan = _on_several_machines(config, place_job(as_run_here(placed), node), node, read_shape(placed))
    return placed.with_trainer(parallel=plan.config.trainer.parallel)


def _recorded_layout(config: Config) -> TrainerLayout | None:
    """The layout of the run in `run.dir`, if it has a checkpoint to go on from."""
    folder = Path(str(config.run.dir))
    if any(folder.glob("checkpoints/step-*")):
        with suppress(OSError, ValueError, KeyError):
            recorded = tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))["trainer"]["parallel"]
            return TrainerLayout(**recorded)
    return None


def _on_several_machines(config: Config, found: JobPlacement, node: Hardware, shape: ModelShape) -> Plan:
    """Where replicas only fill the GPUs, shards may take their place: within each machine, or else over them all."""
    nodes = config.cluster.nodes or 1
    filled = found.config.trainer.parallel
    plans = [_estimated(found, node, nodes, shape)]
    if node.gpus and filled != config.trainer.parallel:
        each = max(1, found.ranks // (filled.tensor * filled.sequence))
        for layout in _shardings(filled, (each, filled.replicas)):
            with suppress(InputError):
                sharded = replace(found, config=found.config.with_trainer(parallel=layout))
                plans.append(_estimated(sharded, node, nodes, shape))
    return _best(plans)


def _shardings(filled: TrainerLayout, degrees: Iterable[int]) -> list[TrainerLayout]:
    """The layouts in which so many of the replicas are shards of one, for each degree that divides them."""
    dividing = (degree for degree in degrees if filled.replicas % degree == 0)
    return [filled.model_copy(update={"replicas": filled.replicas // shard, "shard": shard}) for shard in dividing]


def _on_one_machine(config: Config, node: Hardware, shape: ModelShape) -> Plan:
    """With no layout set, the trainer takes every free GPU, or half of them if the rest can generate meanwhile."""

    def planned(layout: TrainerLayout) -> Plan:
        chosen = config.with_trainer(parallel=layout)
        placement = devices.divide(chosen, node, layout.processes, tuple(config.generator.urls))
        return _estimated(JobPlacement(chosen, layout.processes, placement, ()), node, 1, shape)

    plans = []
    if devices.leaves_layout_open(config, node):
        free = len(node.gpus) - len(devices.reserved_gpus(config, node.gpus))
        for total in [math.ceil(free / 2)] * bool(config.rollout.max_lag) + [free]:
            for layout in (TrainerLayout(replicas=total), TrainerLayout(shard=total)):
                with suppress(InputError):
                    plans.append(planned(layout))
    if not plans:
        return planned(config.trainer.parallel)
    return _best([plan for plan in plans if not plan.idle_gpus] or plans)


def _best(plans: list[Plan]) -> Plan:
    """The first of the most comfortable, or the nearest to fitting."""
    return max(plans, key=lambda plan: plan.comfort or -plan.needed)


def _estimated(found: JobPlacement, node: Hardware, nodes: int, shape: ModelShape) -> Plan:
    """A GPU may refuse the exact kernels. So with `auto` a run fits only if it also does on stock operations."""
    plan = _estimated_as_set(found, node, nodes, shape)
    if node.gpus and plan.fits and found.config.model.kernels == "auto":
        refused = _estimated_as_set(replace(found, config=found.config.with_model(kernels="stock")), node, nodes, shape)
        return plan if refused.fits else replace(refused, config=found.config)
    return plan


def _estimated_as_set(found: JobPlacement, node: Hardware, nodes: int, shape: ModelShape) -> Plan:
    training, generating = node_counts(found.config)
    config = found.config
    placement = found.placement
    tensor = config.generator.parallel.tensor
    check_tensor_degree(
        "trainer.parallel.tensor", config.trainer.parallel.tensor, config.model.name, shape.architecture
    )
    if config.model.quantize:
        check_quantized(config.trainer)
    if config.generator.spec.native:
        check_tensor_degree("generator.parallel.tensor", tensor, config.model.name, shape.architecture)

    estimate = Estimate(config, shape, node)
    assignment = placement.trainer
    shares_devices = placement.generation == "shared" and (bool(node.gpus) or not placement.servers)
    memory = estimate.trainer(shares_devices)
    roles = [Role("trainer", range(training), found.ranks, assignment.devices, assignment.threads, memory)]
    assignments, where = (
        (found.servers, range(training, training + generating)) if generating else (placement.servers, range(1))
    )
    servers = len(assignments) * len(where)
    if assignments and not shares_devices:
        gpus = tuple(gpu for assignment in assignments for gpu in assignment.devices)
        memory = estimate.server(servers)
        roles.append(Role("generator", where, len(assignments) * tensor, gpus, assignments[0].threads, memory))
    if node.gpus or config.slurm:  # the cores of absent machines are not known, and beside GPUs hardly matter
        roles = [replace(role, threads=None) for role in roles]
    generation = "separate" if generating else placement.generation
    decoding = None
    if generation != "attached":
        decoding = estimate.decoding(roles[-1].memory, estimate.shared_engines if shares_devices else servers)
    share = estimate.share_needed(roles[-1].memory, shared=shares_devices) if servers else None
    nodes = max(nodes, training + generating)
    return Plan(config, node, nodes, generation, servers, roles, estimate.micro_batch_tokens, decoding, share)


def _with_node_roles(config: Config, node: Hardware, nodes: int) -> Config:
    """Divide `cluster.nodes` into those that train and those that generate, where the config leaves that open."""
    devices.check_agreement(config)
    config = config.model_copy(deep=True)
    cluster = config.cluster
    generator = config.generator
    layout = config.trainer.parallel
    if cluster.generator_nodes >= nodes:
        raise InputError(f"cluster.generator_nodes: it leaves none of the {nodes} nodes to train. Raise cluster.nodes.")
    if cluster.generator_nodes or cluster.head or cluster.generator_devices:
        return config
    each = max(1, len(node.gpus))
    generating = 0
    if cluster.generator_fraction:
        generating = devices.share_of(cluster.generator_fraction, nodes)
    elif generator.placement == "separate":
        generating = min(nodes - 1, math.ceil(generator.parallel.replicas * generator.parallel.tensor / each))
    training = nodes - generating
    if layout.replicas * layout.shard > 1:
        training = min(training, math.ceil(layout.processes / each))
        if generator.placement == "auto" and not (generating or generator.urls):
            generating = nodes - training
    cluster.nodes = training + generating
    cluster.generator_nodes = generating
    cluster.generator_fraction = None
    return config
