"""One interface: exact kernels in `cpu` and `gpu`, and PyTorch's own operations in `stock` and `flash`."""

from tandem.kernels.interface import (
    KEY_SEGMENT,
    PAGE_SIZE,
    STATE_TILE,
    Activation,
    CacheWrite,
    Draws,
    FusingKernels,
    Heads,
    Kernels,
    KeySpans,
    LogitTransform,
    Penalties,
    Recurrence,
    fuses,
    runs_on_device,
)

__all__ = [
    "KEY_SEGMENT",
    "PAGE_SIZE",
    "STATE_TILE",
    "Activation",
    "CacheWrite",
    "Draws",
    "FusingKernels",
    "Heads",
    "Kernels",
    "KeySpans",
    "LogitTransform",
    "Penalties",
    "Recurrence",
    "fuses",
    "runs_on_device",
]
