"""Seeds the global generators of `random`, NumPy and PyTorch for the user's code. It imports neither library."""

import random
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

LIBRARIES = ("random", "numpy", "torch")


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
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        seed_libraries(seed)
        yield
