import gc
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the exactness tests are about the CPU kernels
os.environ.pop("TRITON_INTERPRET", None)  # it would put every test on the interpreted GPU kernels
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side; those about threads ask for more
os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection goes over all that PyTorch, transformers and TRL have imported


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture
def project(tmp_path):
    """The path of a config with a tiny model, data and a reward beside it."""
    from tests.support import write_project

    return write_project(tmp_path)
