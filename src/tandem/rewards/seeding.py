"""Seeds the global generators of `random`, NumPy and PyTorch for a reward's call. It imports neither library."""

import random
import sys
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager


def random_libraries() -> set[str]:
    """Those of the three that this process has loaded."""
    return {name for name in ("random", "numpy", "torch") if name in sys.modules}


def seed_libraries(seed: int, libraries: Set[str] | None = None) -> None:
    """Seed the given libraries, or all that are loaded."""
    libraries = random_libraries() if libraries is None else libraries
    if "random" in libraries:
        random.seed(seed)
    if "numpy" in libraries:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in libraries:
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
