"""Chooses which weights the servers get, and how."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.model.towers import tower_prefixes
from tandem.servers.clients.base import Version
from tandem.servers.clients.commands import sends_adapter
from tandem.servers.fleet import Fleet
from tandem.servers.replica import Replica
from tandem.servers.standalone.tandem_transfer import describe_nccl
from tandem.servers.weights.broadcast import Broadcast
from tandem.servers.weights.weights import Disk, Transport, Upload, WeightBuckets
from tandem.types import Placement

if TYPE_CHECKING:
    from tandem.trainer.learner import Learner

logger = logging.getLogger(__name__)

WAYS = {"nccl": "NCCL broadcast", "gloo": "gloo broadcast", "disk": "disk", "http": "HTTP"}


def choose_transport(config: Config, placement: Placement, learner: "Learner", fleet: Fleet, folder: Path) -> Transport:
    """Choose how weights reach these servers, and say so where the config leaves it open.

    `folder` is for those that go through the disk.
    """
    asked = config.generator.weight_sync
    if config.generator.spec.native:
        weights = _for_builtin(config, learner, fleet.replicas)
    else:
        _check_adapters(learner)
        if sends_adapter(config) and _take_adapters(fleet):
            if asked == "auto":
                logger.warning(f"The servers get the adapter by {WAYS['disk']}.")
            return Disk(fleet, folder, partial(learner.save_adapter, with_tokenizer=False), is_adapter=True)
        weights = WeightBuckets(learner, "merged", config.model.dtype)

    way, reason = choose_way(config, placement, fleet.replicas)
    if asked == "auto" or reason:
        logger.warning(f"The servers get the weights by {WAYS[way]}{f', because {reason}' if reason else ''}.")
    if way == "disk":
        return Disk(fleet, folder, weights.save)
    if way == "http":
        return Upload(fleet, weights)
    return Broadcast(fleet, weights, way, config.generator.timeout)


def choose_way(config: Config, placement: Placement, replicas: list[Replica]) -> tuple[str, str | None]:
    """Return a key of WAYS that works with these servers, and the reason if it is a fallback."""
    generator = config.generator
    is_auto = generator.weight_sync == "auto"
    if generator.weight_sync in ("disk", "http"):
        return generator.weight_sync, None
    if unable := next((replica for replica in replicas if replica.description.no_broadcast), None):
        reason = f"the server at {unable.url} cannot take a broadcast: {unable.description.no_broadcast}"
        if is_auto:
            return "disk", reason
        raise InputError(f'generator.weight_sync: {reason}. Use "disk", or start each replica with `tandem serve`.')
    if placement.generation == "shared":
        return "disk" if is_auto else "gloo", "they share the trainer's devices"

    on_gpus = bool(placement.trainer.devices) and all(replica.description.on_gpu for replica in replicas)
    obstacle = next(filter(None, map(_nccl_obstacle, replicas)), None) if on_gpus else None
    if on_gpus and not obstacle:
        return "nccl", None
    if is_auto and generator.spec.native and placement.generation == "attached":
        return "http", obstacle  # which also passes through a tunnel or a proxy
    if is_auto and obstacle and not generator.urls:  # a server that the user started may not see the run folder
        return "disk", obstacle
    return "gloo", obstacle


def _nccl_obstacle(replica: Replica) -> str | None:
    """Why NCCL would refuse to join this server to the trainer, or hang."""
    ours = describe_nccl()
    for theirs in replica.description.nccl or ({},):
        if not (theirs and ours):
            return f"{f'the server at {replica.url}' if ours else 'the trainer'} does not report a version of NCCL"
        if theirs["build"] != ours["build"]:
            return f"the trainer has NCCL {ours['build']} and the server at {replica.url} has {theirs['build']}"
        if theirs["gpu"] == ours["gpu"]:
            return f"the server at {replica.url} is on the trainer's GPU, where NCCL cannot reach it"
    return None


def _for_builtin(config: Config, learner: "Learner", replicas: list[Replica]) -> WeightBuckets:
    """A model from Python may have adapters or frozen weights that the config, and so the server, knows nothing of."""
    towers = tower_prefixes(learner.policy.model, config.model.train_vision)  # the frozen ones, which it has already
    weights = WeightBuckets(learner, "trained", "float32", towers)
    if config.lora is None and weights.all_shapes != replicas[0].description.shapes:
        weights = WeightBuckets(learner, "merged", "float32", towers)
    expected = weights.all_shapes
    mode = (config.model.kernels, config.model.dtype)
    for replica in replicas:
        theirs = replica.description.mode or ()
        shapes = replica.description.shapes or {}
        if differing := set(shapes.items()) ^ set(expected.items()):
            name = min(differing)[0]
            difference = f"{name} is {shapes.get(name, 'absent')} there and {expected.get(name, 'absent')} here"
        elif theirs != mode:
            difference = f"its kernels and dtype are {', '.join(theirs)}, not {', '.join(mode)}"
        else:
            continue
        raise InputError(
            f"model: the server at {replica.url} does not run the trainer's model: {difference}. Give it the same "
            "[model] and [lora]."
        )
    return weights


def _take_adapters(fleet: Fleet) -> bool:
    """Not on top of whole weights from an earlier run, which may have the adapter in them already."""
    if not all(replica.description.takes_adapters for replica in fleet.replicas):
        return False
    return not any(map(Version.replaced_the_base, fleet.on_all(lambda client: client.held_version()).values()))


def _check_adapters(learner: "Learner") -> None:
    """Where those two share a weight, the engine would apply an adapter on one to both, or drop it."""
    names = learner.weight_shapes("trained") if learner.has_adapters else {}
    if any("lora_embedding" in name or "lm_head" in name for name in names):
        raise InputError(
            "lora.target_modules: vLLM and SGLang cannot follow an adapter on the embedding or the output head. "
            "Leave those out, or use the built-in engine."
        )
