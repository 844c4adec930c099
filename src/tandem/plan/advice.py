"""Goes through a fixed list of remedies, mildest first, for one with which a run fits, and fits well."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from tandem.config.keys import set_key
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch.hardware import GIB, Hardware, described_node
from tandem.model.sharding.limits import TensorLimits
from tandem.plan.arrangement import Plan, arrange
from tandem.plan.shape import ModelShape

Changes = dict[str, Any]  # by dotted key

GPUS_PER_NODE = 8  # as many as a machine is advised to have
MOST_FOR_AN_ENGINE = 0.9  # of a GPU, as `generator.memory_fraction`


def advise(config: Config, plan: Plan, shape: ModelShape) -> Changes | None:
    """Find overrides with which the run fits, or fits better, if any.

    A run that fits already is offered only the first kind of remedy. Within a kind, a comfortable fit comes first.
    """
    if plan.fits is None or plan.comfort == 2:
        return None

    def comfort(changes: Changes) -> int:
        values = config.model_dump()
        for key, value in changes.items():
            set_key(values, key, value)
        try:
            changed = Config.model_validate(values)
            node = plan.node
            if changed.cluster.gpus_per_node != config.cluster.gpus_per_node:
                node = Hardware(described_node(changed.cluster).gpus, node.cores, node.memory)
            return arrange(changed, node, shape).comfort
        except (InputError, ValidationError):
            return 0

    for candidates in itertools.islice(_remedies(config, plan, shape), 1 if plan.fits else None):
        best = max(candidates, key=comfort)
        if (reached := comfort(best)) > plan.comfort:
            layout = {key for key in _layout() if best.get(key, 1) > 1}
            for key in reversed([key for key in best if key not in layout]):  # leave out what is not needed
                fewer = {other: value for other, value in best.items() if other != key}
                best = fewer if comfort(fewer) == reached else best
            return best
    return None


def _remedies(config: Config, plan: Plan, shape: ModelShape) -> Iterator[list[Changes]]:
    """Yield each kind of remedy as a list of changes: layouts, offloading, LoRA, 4 bits, and more GPUs."""
    gpus = len(plan.node.gpus)
    degrees = TensorLimits.of(config.model.name, shape.architecture).degrees(max(gpus, GPUS_PER_NODE))
    generators: list[Changes] = [{}, *({"generator.parallel.tensor": degree} for degree in degrees[1:] if gpus)]
    if plan.share_needed and plan.share_needed < MOST_FOR_AN_ENGINE:
        generators.insert(1, {"generator.memory_fraction": min(MOST_FOR_AN_ENGINE, round(plan.share_needed + 0.15, 1))})
    checkpointing: Changes = {"trainer.activation_checkpointing": True}
    small = checkpointing | {"trainer.micro_batch_tokens": "auto", "generator.cache_gb": None}
    if not gpus:  # there, nothing sizes itself
        small["trainer.micro_batch_tokens"] = min(512, plan.micro_batch_tokens)
        a_sixteenth = round((plan.node.memory or 0) / 16 / GIB, 2) or 0.01
        small["generator.cache_gb"] = min(config.generator.cache_gb or math.inf, a_sixteenth)

    # The trainer takes all the GPUs, or half of them where the rest can generate meanwhile.
    is_divided = config.slurm or config.cluster.generator_nodes or config.cluster.generator_fraction
    every = max(1, gpus * (len(plan.roles[0].nodes) if is_divided else plan.nodes))
    totals = sorted({every, max(1, every // 2)}, reverse=not config.rollout.max_lag)
    layouts = [{}, *(_layout(**{degree: total}) for total in totals for degree in ("replicas", "shard"))]
    for degree, size in itertools.product(("sequence", "tensor"), (2, 4, 8)):
        layouts += [_layout(**{"shard": every // size, degree: size})] if every % size == 0 else []

    def in_each_layout(*savings: Changes) -> list[Changes]:
        choices = itertools.product(layouts, savings, generators)
        return [layout | generator | saving for layout, saving, generator in choices]

    adapted = small if config.lora else small | {"lora.rank": 32}
    exact = [small | {"model.kernels": "exact"}] if gpus and config.model.kernels == "auto" and not plan.fits else []
    yield in_each_layout({}, small, *exact)  # `auto` has to leave room for stock operations
    yield in_each_layout(small | {"trainer.cpu_offload": True})
    yield in_each_layout(adapted)
    yield in_each_layout(adapted | {"model.quantize": "nf4"})
    for doublings in range(1, 9) if gpus else ():
        yield [_more_gpus(config, gpus, every * 2**doublings) | generator | small for generator in generators]


def _more_gpus(config: Config, gpus: int, total: int) -> Changes:
    if config.slurm:
        return _layout(shard=total) | {"slurm.trainer_nodes": total // gpus, "cluster.nodes": None}
    each = max(gpus, min(GPUS_PER_NODE, total))
    nodes = math.ceil(total / each)
    hardware = {"cluster.nodes": nodes + config.cluster.generator_nodes, "cluster.gpus_per_node": each}
    shared = {"generator.placement": "auto", "cluster.generator_fraction": None, "cluster.generator_devices": None}
    return _layout(shard=nodes * each) | hardware | shared


def _layout(**degrees: int) -> Changes:
    return {f"trainer.parallel.{name}": degrees.get(name, 1) for name in ("replicas", "shard", "tensor", "sequence")}
