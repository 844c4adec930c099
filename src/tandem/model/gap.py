"""How far the generator's log-probabilities may be from the trainer's."""

from typing import TYPE_CHECKING

from tandem.config.schema import Config

if TYPE_CHECKING:
    from tandem.model.policy import Backend

GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.5}  # rounding stays well below these, and a fault does not


def is_exact(config: Config, backend: "Backend", *, adapters_merged: bool = False) -> bool:
    """Whether generator and trainer must give the same bits. Adding adapters into the weights rounds differently."""
    return backend.kernels.EXACT and config.generator.spec.native and not adapters_merged
