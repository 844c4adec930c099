"""PyTorch and transformers make a million objects as they load, and the garbage collector would go over them often."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # file them as old without a look at them, unless that would thaw others
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
