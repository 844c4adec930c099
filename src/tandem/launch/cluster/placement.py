"""Places the trainer's ranks and the servers on the nodes of a cluster, or of a Slurm job."""

from dataclasses import dataclass, replace

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch import devices, layouts
from tandem.launch.hardware import Hardware
from tandem.types import DeviceAssignment, Placement


@dataclass(frozen=True)
class JobPlacement:
    """What runs on each kind of node."""

    config: Config  # with its layout filled in
    ranks: int  # on each trainer node
    placement: Placement  # of the first trainer node
    servers: tuple[DeviceAssignment, ...]  # on each generator node


def node_counts(config: Config) -> tuple[int, int]:
    """The numbers of nodes that train and that generate."""
    if config.slurm:
        return config.slurm.trainer_nodes, config.slurm.generator_nodes
    return (config.cluster.nodes or 1) - config.cluster.generator_nodes, config.cluster.generator_nodes


def place_job(config: Config, node: Hardware) -> JobPlacement:
    """Place a run on nodes like this one.

    A layout with no data-parallel degree gets as many replicas as fill the trainer nodes.
    """
    config = config.model_copy(deep=True)
    layout = config.trainer.parallel
    devices.check_agreement(config)
    nodes, generating = node_counts(config)
    if config.cluster.nodes not in (None, nodes + generating):
        raise InputError(f"cluster.nodes: [slurm] asks for {nodes + generating}. Remove cluster.nodes.")
    elsewhere = bool(generating or config.generator.urls)
    gpus = len(node.gpus) - (0 if elsewhere else len(devices.reserved_gpus(config, node.gpus)))
    room = nodes * max(1, gpus)
    if layout.replicas == layout.shard == 1 and room % layout.processes == 0:
        layout.replicas = room // layout.processes
    if layout.processes % nodes:
        nearest = nodes * min(gpus or layout.processes, max(1, round(layout.processes / nodes)))
        raise InputError(
            f"trainer.parallel: {layouts.describe(layout)} cannot be spread evenly over the {nodes} nodes that "
            f"train. {layouts.suggest(config, nearest)}"
        )
    ranks = layout.processes // nodes
    urls = tuple(config.generator.urls) or ("",) * generating  # not known before the servers start
    placement = devices.divide(config, node, ranks, urls)
    return JobPlacement(config, ranks, placement, servers_on(config, node))


def servers_on(config: Config, node: Hardware) -> tuple[DeviceAssignment, ...]:
    """Divide a generator node among its share of the servers."""
    nodes = node_counts(config)[1]
    layout = config.generator.parallel
    if not nodes:
        return ()
    if layout.replicas > 1 and layout.replicas % nodes:
        raise InputError(
            f"generator.parallel.replicas: {layout.replicas} servers cannot be spread evenly over the {nodes} nodes "
            f"that generate. Set it to {max(1, round(layout.replicas / nodes)) * nodes}, or to 1 to fill them."
        )
    each = max(1, layout.replicas // nodes)
    assignments = devices.assign_servers(config, node.gpus, each)[: each if layout.replicas > 1 else None]
    return tuple(
        replace(assignment, threads=devices.threads_each(node.cores, len(assignments) * layout.tensor))
        for assignment in assignments
    )
