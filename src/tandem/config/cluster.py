"""The `[cluster]` and `[slurm]` sections."""

from typing import Annotated

from pydantic import Field

from tandem.config.section import Count, Section


class ClusterConfig(Section):
    generator_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the devices that generates."""
    generator_devices: list[Annotated[int, Field(ge=0)]] | None = None
    """The devices that generate, counted within `CUDA_VISIBLE_DEVICES`."""


class SlurmConfig(Section):
    trainer_nodes: Count = 1
    """Nodes that train."""
    generator_nodes: Annotated[int, Field(ge=0)] = 0
    """Nodes that generate."""
