"""Chooses which weights the servers get, and how."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.servers.clients.base import Version
from tandem.servers.clients.commands import sends_adapter
from tandem.servers.fleet import Fleet
from tandem.servers.replica import Replica
from tandem.servers.weights.broadcast import Broadcast
from tandem.servers.weights.weights import Disk, Transport, Upload, WeightBuckets
from tandem.types import Placement

if TYPE_CHECKING:
    from tandem.trainer.learner import Learner


def choose_transport(config: Config, placement: Placement, learner: "Learner", fleet: Fleet, folder: Path) -> Transport:
    """Choose how weights reach these servers. `folder` is for those that go through the disk."""
    replicas = fleet.replicas
    builtin = config.generator.spec.native
    way = config.generator.weight_sync
    if builtin:
        weights = _for_builtin(config, learner, replicas)
    else:
        _check_adapters(learner)
        if sends_adapter(config) and _take_adapters(fleet):
            return Disk(fleet, folder, partial(learner.save_adapter, with_tokenizer=False), is_adapter=True)
        weights = WeightBuckets(learner, "merged", config.model.dtype)

    shared = placement.generation == "shared"  # NCCL refuses two ranks on one GPU
    nccl = bool(placement.trainer.devices) and not shared and all(each.description.on_gpu for each in replicas)
    unable = next((replica for replica in replicas if replica.description.no_broadcast), None)
    if way == "auto" and (shared or unable):
        way = "disk"
    elif way == "auto" and builtin and placement.generation == "attached" and not nccl:
        way = "http"  # which also passes through a tunnel or a proxy
    if way == "disk":
        return Disk(fleet, folder, weights.save)
    if way == "http":
        return Upload(fleet, weights)
    if unable:
        raise InputError(
            f"generator.weight_sync: the server at {unable.url} cannot take a broadcast, because "
            f'{unable.description.no_broadcast}. Use "disk", or start each replica with `tandem serve`.'
        )
    return Broadcast(fleet, weights, "nccl" if nccl else "gloo", config.generator.timeout)


def _for_builtin(config: Config, learner: "Learner", replicas: list[Replica]) -> WeightBuckets:
    """A model from Python may have adapters or frozen weights that the config, and so the server, knows nothing of."""
    expected = learner.weight_shapes("trained")
    mode = (config.model.kernels, config.model.dtype)
    as_trained = config.lora is not None or expected == replicas[0].description.shapes
    if not as_trained:
        expected = learner.weight_shapes("merged")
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
    return WeightBuckets(learner, "trained" if as_trained else "merged", "float32")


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
