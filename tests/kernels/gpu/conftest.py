import os

import pytest

os.environ.pop("TRITON_INTERPRET", None)  # the fixture interprets, and for its own tests only
pytest.importorskip("triton")


@pytest.fixture(scope="module")
def simulated_gpu():
    """While it lasts, the start-up check takes the GPU's kernels, and decoding replays recorded steps."""
    import tandem.kernels.gpu  # noqa: F401  before the variable is set, so that the kernels can still be compiled
    from tests.kernels.gpu import simulation

    with pytest.MonkeyPatch.context() as patch, simulation.flash_attention():
        scope = simulation.interpret(patch)
        simulation.record_graphs(patch)
        yield
        scope.restore()


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
