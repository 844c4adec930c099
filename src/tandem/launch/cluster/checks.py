"""The part of the preflight that is for a cluster's nodes: their configs, and a collective with the head."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tandem.config.limits import leaves
from tandem.config.locations import check_model
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch import preflight
from tandem.launch.cluster.placement import node_counts
from tandem.launch.preflight import NodeReport
from tandem.servers.checks import check_engine_installed
from tandem.system.digest import digest

MAY_DIFFER = ("cluster.head", "cluster.node_rank", "cluster.join_timeout", "run.threads", "generator.python")
COLLECTIVE_TIMEOUT = timedelta(seconds=30)


def report_of(config: Config, rank: int, marker: str | None, model_digests: Mapping[str, str]) -> NodeReport:
    """Report on this node. Settings travel as digests, since a reward's arguments may hold a key."""
    report = preflight.inspect_node(marker, config.cluster.gpus_per_node)
    values = leaves(config.model_dump(exclude_none=True))
    report.settings = {key: digest([value]) for key, value in values if key not in MAY_DIFFER}
    try:
        check_model("model.name", config.model.name, config.model.revision)
        if rank >= node_counts(config)[0]:
            check_engine_installed(config)
    except InputError as error:
        report.problems.append(f"fails a check of {error}")
    report.settings["the model's files"] = digest(sorted(model_digests.items()))
    return report


def add_up_in_pair(store: Any, index: int, address: str) -> None:
    """Run one all-reduce between the head, with index 0, and a node. Raises RuntimeError if it fails or is late."""
    import torch

    from tandem.servers.standalone.tandem_transfer import form_group

    group = form_group(store, "preflight", index, 2, "gloo", address, COLLECTIVE_TIMEOUT.total_seconds())
    total = torch.tensor([index + 1])
    group.allreduce([total]).wait()
    if int(total) != 3:
        raise RuntimeError(f"1 + 2 came to {int(total)}")
