"""One interface: exact kernels in `cpu` and `gpu`, and PyTorch's own operations in `stock` and `flash`."""

from tandem.kernels.interface import (
    PAGE_SIZE,
    Activation,
    Draws,
    Kernels,
    KeySpans,
    LogitTransform,
    Penalties,
    runs_on_device,
)

__all__ = ["PAGE_SIZE", "Activation", "Draws", "Kernels", "KeySpans", "LogitTransform", "Penalties", "runs_on_device"]
