"""Searches for the smallest change that makes a run fit."""

import math
from collections.abc import Iterator
from typing import Any

from tandem.config.keys import set_key
from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError
from tandem.launch.hardware import Hardware, described_node
from tandem.launch.layouts import layouts_of
from tandem.model.sharding.limits import TensorLimits
from tandem.plan.arrangement import Plan, arrange
from tandem.plan.shape import ModelShape

Changes = dict[str, Any]  # by dotted key

CHECKPOINTING: Changes = {"trainer.activation_checkpointing": True}
LORA: Changes = {"lora.rank": 32}
HOST_MEMORY_PER_GPU = 2  # what a machine is taken to have, as a multiple of its GPUs' memory
GPUS_PER_NODE = 8  # as many as a machine is advised to have


def advise(config: Config, plan: Plan, shape: ModelShape) -> Changes | None:
    """Find overrides with which the run fits, if any.

    Offloading, then LoRA, then more GPUs come only where no layout is enough.
    """

    def fits(changes: Changes) -> bool:
        values = config.model_dump()
        for key, value in changes.items():
            set_key(values, key, value)
        changed = Config.model_validate(values)
        node = plan.node
        if changed.cluster.gpus_per_node != config.cluster.gpus_per_node:
            node = Hardware(described_node(changed.cluster).gpus, node.cores, node.memory)
        try:
            tried = arrange(changed, node, shape)
        except InputError:
            return False
        trainer = tried.roles[0]
        host = HOST_MEMORY_PER_GPU * len(node.gpus) * (node.memory or 0)
        offloads_too_much = "trainer.cpu_offload" in changes and trainer.processes * trainer.memory.host > host
        return bool(tried.fits) and not offloads_too_much

    found = next(filter(fits, _candidates(config, plan, shape)), None)
    for key in reversed(list(found or ())):
        assert found is not None
        fewer = {other: value for other, value in found.items() if other != key}
        if fits(fewer) and (not key.startswith("trainer.parallel") or found[key] == _degree(config, key)):
            found = fewer
    return found


def _degree(config: Config, key: str) -> int:
    return getattr(config.trainer.parallel, key.rpartition(".")[2])


def _candidates(config: Config, plan: Plan, shape: ModelShape) -> Iterator[Changes]:
    gpus = len(plan.node.gpus)
    degrees = TensorLimits.of(config.model.name, shape.architecture).degrees(max(gpus, GPUS_PER_NODE))
    generators: list[Changes] = [{}, *({"generator.parallel.tensor": degree} for degree in degrees[1:] if gpus)]
    small = {
        **CHECKPOINTING,
        "trainer.micro_batch_tokens": min(512, config.trainer.micro_batch_tokens),
        "generator.cache_gb": min(
            config.generator.cache_gb or math.inf, round((plan.node.memory or 0) / 2**34, 2) or 0.01
        ),
    }
    offload = [{**small, "trainer.cpu_offload": True}] if gpus > 1 else []
    for savings in ({}, CHECKPOINTING, small, *offload, *([] if config.lora else [{**small, **LORA}])):
        for layout in _layouts(plan, degrees):
            for generator in generators:
                yield {**{f"trainer.parallel.{name}": degree for name, degree in layout}, **generator, **savings}
    for more in _more_gpus(config, plan) if gpus else ():
        yield from ({**more, **generator, **small} for generator in generators)


def _layouts(plan: Plan, degrees: list[int]) -> list[TrainerLayout]:
    """Those that communicate least come first, and of them those nearest in size to the present one."""
    present = plan.config.trainer.parallel
    gpus = len(plan.node.gpus)
    totals = {1, present.processes, *range(1, gpus + 1)}
    totals |= {nodes * each for nodes in range(1, plan.nodes + 1) for each in (gpus, gpus // 2) if each}
    degrees = [degree for degree in degrees if degree <= max(1, gpus)]  # tensor parallelism stays within a machine
    layouts = [layout for total in totals for layout in layouts_of(total, degrees) if layout.sequence.bit_count() == 1]

    def cost(layout: TrainerLayout) -> tuple[bool, int, float, int]:
        resizing = abs(math.log(layout.processes / present.processes))
        return layout != present, layout.tensor * layout.sequence, resizing, layout.shard

    return sorted(layouts, key=cost)


def _more_gpus(config: Config, plan: Plan) -> Iterator[Changes]:
    trainer = plan.roles[0]
    gpus = len(plan.node.gpus)
    for doublings in range(1, 9):
        total = len(trainer.nodes) * gpus * 2**doublings
        each = gpus if config.slurm else max(gpus, min(GPUS_PER_NODE, total))
        nodes = math.ceil(total / each)
        hardware: Changes = {"slurm.trainer_nodes": nodes, "cluster.nodes": None}
        if not config.slurm:
            hardware = {"cluster.nodes": nodes, "cluster.gpus_per_node": each, "generator.placement": "auto"}
            hardware |= {"cluster.generator_fraction": None, "cluster.generator_devices": None}
        layout = TrainerLayout(shard=nodes * each)
        yield {**{f"trainer.parallel.{name}": degree for name, degree in layout}, **hardware}
