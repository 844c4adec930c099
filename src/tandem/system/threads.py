"""Control over PyTorch's CPU threads, which the exact kernels use too."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Run PyTorch on this number of threads within the block. None leaves the number as it is."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def one_thread() -> AbstractContextManager[None]:
    """Run PyTorch on one thread, for small work whose last bits would change with the way threads divide it."""
    return threads(1)
