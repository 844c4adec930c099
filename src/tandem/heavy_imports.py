"""PyTorch and transformers make a million objects as they load, and the garbage collector would go over them often."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    if not gc.isenabled() or gc.get_freeze_count():  # the program has its own plans for the collector
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with the next line, it files them as old without a look at them
        gc.unfreeze()
        gc.enable()
