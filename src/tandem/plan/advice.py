"""Searches for the least drastic change with which a run fits, and fits well."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import ValidationError

from tandem.config.keys import set_key
from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError
from tandem.launch.hardware import GIB, Hardware, described_node
from tandem.launch.layouts import layouts_of
from tandem.model.sharding.limits import TensorLimits
from tandem.plan.arrangement import Plan, arrange
from tandem.plan.shape import ModelShape

Changes = dict[str, Any]  # by dotted key

CHECKPOINTING: Changes = {"trainer.activation_checkpointing": True}
LORA: Changes = {"lora.rank": 32}
HOST_MEMORY_PER_GPU = 2  # what a machine is taken to have, as a multiple of its GPUs' memory
GPUS_PER_NODE = 8  # as many as a machine is advised to have
MOST_FOR_AN_ENGINE = 0.9  # of a GPU, as `generator.memory_fraction`


def advise(config: Config, plan: Plan, shape: ModelShape) -> Changes | None:
    """Find overrides with which the run fits, or fits better, if any.

    Offloading, then LoRA, then 4 bits, then more GPUs come only where no layout is enough, and only for a run that
    does not fit. Of the ways that each offers, one that is comfortable comes before one that merely fits.
    """
    if plan.fits is None or is_comfortable(plan):
        return None

    def tried(changes: Changes) -> Plan | None:
        values = config.model_dump()
        for key, value in changes.items():
            set_key(values, key, value)
        try:
            changed = Config.model_validate(values)
            node = plan.node
            if changed.cluster.gpus_per_node != config.cluster.gpus_per_node:
                node = Hardware(described_node(changed.cluster).gpus, node.cores, node.memory)
            found = arrange(changed, node, shape)
        except (InputError, ValidationError):
            return None
        trainer = found.roles[0]
        host = HOST_MEMORY_PER_GPU * len(node.gpus) * (node.memory or 0)
        return None if "trainer.cpu_offload" in changes and trainer.processes * trainer.memory.host > host else found

    for candidates in itertools.islice(_remedies(config, plan, shape), 1 if plan.fits else None):
        fitting = None
        for changes in candidates:
            found = tried(changes)
            if is_comfortable(found):
                return _fewest(config, changes, lambda fewer: is_comfortable(tried(fewer)))
            if fitting is None and _fits(found):
                fitting = changes
        if fitting and not plan.fits:
            return _fewest(config, fitting, lambda fewer: _fits(tried(fewer)))
    return None


def is_comfortable(plan: Plan | None) -> bool:
    """Whether a run fits with memory to spare, uses every GPU, and decodes enough samples at once."""
    if plan is None or not plan.fits:
        return False
    return not (plan.is_tight or plan.idle_gpus or (plan.decoding and plan.decoding.is_cramped))


def _fits(plan: Plan | None) -> bool:
    return plan is not None and bool(plan.fits)


def _fewest(config: Config, changes: Changes, suffices: Callable[[Changes], bool]) -> Changes:
    """Leave out each change that is not needed. A layout is kept whole, less the degrees that it does not change."""
    for key in reversed(list(changes)):
        fewer = {other: value for other, value in changes.items() if other != key}
        section, _, name = key.rpartition(".")
        if (section != "trainer.parallel" or changes[key] == getattr(config.trainer.parallel, name)) and suffices(
            fewer
        ):
            changes = fewer
    return changes


def _remedies(config: Config, plan: Plan, shape: ModelShape) -> Iterator[list[Changes]]:
    """Lists of changes to try. Each list asks more of the user than the one before."""
    gpus = len(plan.node.gpus)
    degrees = TensorLimits.of(config.model.name, shape.architecture).degrees(max(gpus, GPUS_PER_NODE))
    generators: list[Changes] = [{}, *({"generator.parallel.tensor": degree} for degree in degrees[1:] if gpus)]
    if plan.share_needed and plan.share_needed < MOST_FOR_AN_ENGINE:
        fraction = min(MOST_FOR_AN_ENGINE, round(plan.share_needed + 0.15, 1))
        generators.insert(1, {"generator.memory_fraction": fraction})
    layouts = [{f"trainer.parallel.{name}": degree for name, degree in layout} for layout in _layouts(plan, degrees)]
    small: Changes = {**CHECKPOINTING, "trainer.micro_batch_tokens": "auto", "generator.cache_gb": None}
    savings = [{}, small]
    if not gpus:  # there, nothing sizes itself
        small["trainer.micro_batch_tokens"] = min(512, plan.micro_batch_tokens)
        a_sixteenth = round((plan.node.memory or 0) / 16 / GIB, 2) or 0.01
        small["generator.cache_gb"] = min(config.generator.cache_gb or math.inf, a_sixteenth)
        savings.insert(1, CHECKPOINTING)

    def in_each_layout(*ways: Changes) -> list[Changes]:
        choices = itertools.product(layouts, ways, generators)
        return [layout | generator | saving for layout, saving, generator in choices]

    yield in_each_layout(*savings)
    if gpus > 1:
        yield in_each_layout(small | {"trainer.cpu_offload": True})
    adapted = small if config.lora else small | LORA
    if not config.lora:
        yield in_each_layout(adapted)
    yield in_each_layout(adapted | {"model.quantize": "nf4"})
    if gpus:
        yield [more | generator | small for more in _more_gpus(config, plan) for generator in generators]


def _layouts(plan: Plan, degrees: list[int]) -> list[TrainerLayout]:
    """The present one, and then those that communicate least, of which the first give the trainer its due of GPUs."""
    config = plan.config
    present = config.trainer.parallel
    gpus = len(plan.node.gpus)
    totals = {1, present.processes, *range(1, gpus + 1)}
    totals |= {nodes * each for nodes in range(1, plan.nodes + 1) for each in (gpus, gpus // 2) if each}
    degrees = [degree for degree in degrees if degree <= max(1, gpus)]  # tensor parallelism stays within a machine
    layouts = [layout for total in totals for layout in layouts_of(total, degrees) if layout.sequence.bit_count() == 1]
    # Without a lag, GPUs that only generate or only train would wait for each other.
    due = max(1, plan.nodes * gpus / (2 if config.rollout.max_lag else 1))

    def cost(layout: TrainerLayout) -> tuple[bool, int, float, bool, int]:
        # Sharding over part of a machine would save no time, and less memory.
        is_unusual = layout.shard not in (1, gpus) and layout.replicas > 1
        distance = abs(math.log(layout.processes / due))
        return layout != present, layout.tensor * layout.sequence, distance, is_unusual, layout.shard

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
            hardware = {"cluster.nodes": nodes + config.cluster.generator_nodes, "cluster.gpus_per_node": each}
            hardware |= {"generator.placement": "auto"}
            hardware |= {"cluster.generator_fraction": None, "cluster.generator_devices": None}
        layout = TrainerLayout(shard=nodes * each)
        yield {**{f"trainer.parallel.{name}": degree for name, degree in layout}, **hardware}
