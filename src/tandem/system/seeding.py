"""Seeds the global generators of `random`, NumPy and PyTorch for the user's code. It imports neither library."""

import random
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

_STATES = {  # each library's functions that get and set the state
    "random": ("getstate", "setstate"),
    "numpy": ("random.get_state", "random.set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}
LIBRARIES = tuple(_STATES)


def seed_libraries(seed: int, libraries: Collection[str] = LIBRARIES) -> None:
    """Seed those of the libraries that this process has loaded."""
    loaded = {name for name in libraries if name in sys.modules}
    if "random" in loaded:
        random.seed(seed)
    if "numpy" in loaded:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in loaded:
        sys.modules["torch"].manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the libraries inside the block. Afterwards, the caller's own draws on the CPU go on where they were."""
    before = save_states()
    try:
        seed_libraries(seed)
        yield
    finally:
        restore_states(before)


def save_states(libraries: Collection[str] = LIBRARIES) -> dict[str, Any]:
    """Return the state of the global generator of each of the libraries that this process has loaded."""
    return {name: attrgetter(_STATES[name][0])(sys.modules[name])() for name in libraries if name in sys.modules}


def restore_states(states: dict[str, Any]) -> None:
    """Put back what `save_states` returned."""
    for name, state in states.items():
        attrgetter(_STATES[name][1])(sys.modules[name])(state)
