import pytest

from tandem import GRPOConfig, GRPOTrainer
from tests.support import save_tiny_model
from tests.trl.cases import ROWS, SMALL_RUN, spread


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def make_trainer(model_dir, tmp_path):
    """Takes the options of `GRPOConfig` as a dict, and the arguments of `GRPOTrainer` as keywords."""

    def make(options=None, **arguments):
        args = GRPOConfig(tmp_path / "out", **SMALL_RUN | (options or {}))
        return GRPOTrainer(args=args, **{"model": model_dir, "reward_funcs": spread, "train_dataset": ROWS} | arguments)

    return make
