"""Control over PyTorch's CPU threads, which the exact kernels use too."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def one_thread() -> AbstractContextManager[None]:
    """For small work on PyTorch's own operations, whose last bits change with the way threads divide it."""
    return threads(1)
