"""Finds this machine's place in a cluster, from `[cluster]` and from the variables of the platform that started it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tandem.config.cluster import split_address
from tandem.config.keys import leaves
from tandem.config.locations import check_model
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch import preflight
from tandem.launch.cluster.placement import node_counts
from tandem.launch.launcher import Launcher, fit_layout, number_in
from tandem.servers.checks import check_engine_installed
from tandem.system.digest import digest
from tandem.system.network import TOKEN_VARIABLE, given_token, is_loopback_address, join_address

logger = logging.getLogger(__name__)

JOB_HEAD = "TANDEM_HEAD"  # a Slurm job passes it beside the config, as it would mean nothing to a later run
MAY_DIFFER = ("cluster.head", "cluster.node_rank", "cluster.join_timeout", "run.threads", "generator.python")
TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Platform:
    """The cluster as the environment variables of a scheduler or a launcher describe it."""

    name: str = ""
    nodes: int | None = None
    node_rank: int | None = None
    head: str | None = None


@dataclass(frozen=True)
class Membership:
    """This machine's place among those of a run."""

    config: Config  # with `cluster.nodes` filled in
    rank: int
    host: str  # the head's
    port: int
    launcher: Launcher | None = None  # set if its store uses `port`; the head then publishes its own port there
    is_spare: bool = False  # torchrun started several processes here, and the first one stands for the node

    @property
    def address(self) -> str:
        """The head's host and port, for messages."""
        return join_address(self.host, self.port)

    def inspect(self, marker: str | None, model_digests: Mapping[str, str]) -> preflight.NodeReport:
        """Describe this node for the head's checks. Settings are sent as digests, since they may hold a secret."""
        config = self.config
        report = preflight.inspect_node(marker, config.cluster.gpus_per_node)
        values = leaves(config.model_dump(exclude_none=True))
        report.settings = {key: digest([value]) for key, value in values if key not in MAY_DIFFER}
        report.settings["the model's files"] = digest(sorted(model_digests.items()))
        try:
            check_model("model.name", config.model.name, config.model.revision)
            if self.rank >= node_counts(config)[0]:
                check_engine_installed(config)
        except InputError as error:
            report.problems.append(f"fails a check of {error}")
        return report

    @classmethod
    def find(cls, config: Config) -> Self | None:
        """Find this machine's place. Returns None on one machine, and on ranks that the user's launcher started."""
        cluster = config.cluster
        if config.slurm:
            return cls._in_a_job(config)
        launcher = _launcher()
        is_asked_for = bool(cluster.generator_nodes or cluster.head or cluster.node_rank)
        if not is_asked_for and (launcher or cluster.nodes == 1):
            return None
        platform = _platform(launcher)
        if not is_asked_for and (platform.nodes or 1) == 1:
            if (cluster.nodes or 1) > 1:
                logger.warning(f"cluster.nodes is {cluster.nodes}, but without cluster.head only this machine is used.")
            return None

        nodes, rank, head = _filled_in(config, platform)
        if nodes == 1:
            return None
        config = config.model_copy(deep=True)
        config.cluster.nodes = nodes
        if launcher:
            config = fit_layout(config, (nodes - cluster.generator_nodes) * launcher.local_size, launcher.local_size)
        host, port = split_address(head)
        if given_token() is None and not is_loopback_address(host):
            raise InputError(
                f"A run on several machines needs a token. Set {TOKEN_VARIABLE} to the same secret on each, such as "
                "the output of `openssl rand -hex 32`."
            )
        return cls(config, rank, host, port, None if cluster.head else launcher, bool(launcher and launcher.local_rank))

    @classmethod
    def _in_a_job(cls, config: Config) -> Self | None:
        for key in ("head", "node_rank", "generator_nodes"):
            if getattr(config.cluster, key):
                raise InputError(f"cluster.{key}: [slurm] decides this. Remove it, or pass `--slurm none`.")
        if JOB_HEAD not in os.environ:
            return None
        host, port = split_address(os.environ[JOB_HEAD])
        return cls(config, number_in("SLURM_PROCID"), host, port)


def _launcher() -> Launcher | None:
    """Find the user's launcher. A Kubeflow pod has a RANK too, but with a token it counts as a node."""
    is_a_pod = "PET_NNODES" in os.environ and "LOCAL_RANK" not in os.environ
    return None if is_a_pod and given_token() else Launcher.find()


def _platform(launcher: Launcher | None) -> Platform:
    variables = os.environ
    if launcher:
        nodes = launcher.size // launcher.local_size
        address = join_address(launcher.host, launcher.port)
        return Platform("the launcher", nodes, launcher.rank // launcher.local_size, address)
    if variables.get("PET_NNODES"):
        least, _, most = variables["PET_NNODES"].partition(":")
        if not least.isdecimal() or most not in ("", least):
            raise InputError(f"PET_NNODES is {variables['PET_NNODES']!r}, and a run needs one fixed number of nodes.")
        host = variables.get("PET_MASTER_ADDR")
        head = join_address(host, number_in("PET_MASTER_PORT", TORCHRUN_PORT)) if host else None
        return Platform("PET_NNODES", int(least), _optional_number("PET_NODE_RANK"), head)
    if addresses := variables.get("SKYPILOT_NODE_IPS", "").split():
        nodes = number_in("SKYPILOT_NUM_NODES", len(addresses))
        return Platform("SkyPilot", nodes, _optional_number("SKYPILOT_NODE_RANK"), addresses[0])
    return Platform()


def _filled_in(config: Config, platform: Platform) -> tuple[int, int, str]:
    """Return the number of nodes, this one's rank and the head's address. The config overrides the platform."""
    cluster = config.cluster
    nodes = cluster.nodes or platform.nodes
    rank = platform.node_rank if cluster.node_rank is None else cluster.node_rank
    head = cluster.head or platform.head
    if nodes is None:
        raise InputError("cluster.nodes: is required for a run on several machines. Set it to their number.")
    if 1 < (platform.nodes or 1) != nodes:
        raise InputError(f"cluster.nodes: it is {nodes}, and {platform.name} has {platform.nodes}. Remove it.")
    if cluster.generator_nodes >= nodes:
        raise InputError(
            f"cluster.generator_nodes: {cluster.generator_nodes} of {nodes} leaves no node to train. Lower it, or "
            "raise cluster.nodes."
        )
    if nodes == 1 and not rank:
        return 1, 0, ""
    if rank is None or not 0 <= rank < nodes:
        raise InputError(
            f"cluster.node_rank: give each machine its own number from 0 to {nodes - 1}, and 0 to the head."
        )
    if head is None:
        raise InputError('cluster.head: is required. Set it to the address of node 0, as in "node0:29400".')
    return nodes, rank, head


def _optional_number(name: str) -> int | None:
    return number_in(name) if os.environ.get(name) else None
