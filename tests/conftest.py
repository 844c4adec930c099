import contextlib
import functools
import gc
import os
import shutil

os.environ.setdefault("TANDEM_TEST_GPU", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))  # for the tests marked `gpu`
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the exactness tests are about the CPU kernels
os.environ.pop("TRITON_INTERPRET", None)  # it would put every test on the interpreted GPU kernels
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side; those about threads ask for more
os.environ["OMP_WAIT_POLICY"] = "passive"
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, gloo's thread would preempt the one that holds its lock, and then spin on that lock.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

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


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    gc.disable()
    try:
        collected = yield
        if worker := getattr(session.config, "workerinput", None):
            from tests.support import load_kernels

            # Each of xdist's workers compiles its own share first, and then finds the others' in Numba's cache.
            load_kernels(start=int(worker["workerid"].removeprefix("gw")) / worker["workercount"])
        return collected
    finally:
        gc.freeze()  # or each collection goes over all that PyTorch, transformers and TRL have imported
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_is_left():
    """Tests import more libraries as they run, and Tandem collects garbage whenever it lets go of a model."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def original_project(tmp_path_factory):
    """The folder that `project` copies. No test may change it."""
    from tests.support import write_project

    return write_project(tmp_path_factory.mktemp("original")).parent


@pytest.fixture
def project(original_project, tmp_path):
    """The path of a config with a tiny model, data and a reward beside it."""
    return shutil.copytree(original_project, tmp_path, dirs_exist_ok=True) / "config.toml"


@pytest.fixture(scope="session")
def usual_weights(original_project, tmp_path_factory):
    """Gives the final weights of an undisturbed run of `project` with these settings. Each is trained only once."""
    from tests.support import train, weights

    @functools.cache
    def trained(**settings):
        return weights(train(original_project / "config.toml", tmp_path_factory.mktemp("usual"), **settings))

    return trained
