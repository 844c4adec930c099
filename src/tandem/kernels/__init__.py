"""One interface, with exact kernels in `cpu` and PyTorch's own operations in `stock`."""

from tandem.kernels.interface import Activation, Draws, Kernels, KeySpans, LogitTransform

__all__ = ["Activation", "Draws", "Kernels", "KeySpans", "LogitTransform"]
