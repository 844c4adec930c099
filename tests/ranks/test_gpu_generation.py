"""A tensor-parallel engine on the code that a GPU would run, in Triton's interpreter."""

import math
from contextlib import ExitStack

import pytest

from tandem.model import trials
from tandem.servers.serve.model import ServedModel
from tandem.types import Request, Sampling, Tokens
from tests.ranks.pool import LOOPBACK_INTERFACE, Pool, config_of, learner_of
from tests.support import largest_gap, save_tiny_model, tiny_tokenizer

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
PROMPT = [5, 6, 7]
SIMULATION = ExitStack()


def simulate_a_gpu():
    """On each rank, until `SIMULATION` is closed."""
    import tandem.kernels.gpu  # noqa: F401  before the interpreter is switched on
    from tests.kernels.gpu import simulation

    patch = SIMULATION.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(trials, "DEVICE_PROMPT", 3)
    patch.setattr(trials, "GRAPH_SLOTS", 2)
    patch.setattr(trials, "MANY_SLOTS", 2)
    patch.setattr("tandem.engine.decoder.FEWEST_SLOTS", 2)
    patch.setattr("tandem.model.fixed_inputs.SHORTEST_BUCKET", 32)
    SIMULATION.callback(simulation.interpret(patch).restore)
    simulation.record_graphs(patch)
    return ()


@pytest.fixture
def two_simulated_ranks(monkeypatch):
    """With a follower of its own, which stays in the simulation for good."""
    pytest.importorskip("triton")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    pool = Pool()
    try:
        with pool.ranks(2, simulate_a_gpu):
            yield
    finally:
        pool.close()
        SIMULATION.close()


@pytest.mark.slow
@pytest.mark.usefixtures("two_simulated_ranks")
def test_its_graphs_have_the_bits_of_one_process_in_bfloat16_and_outlast_an_update(tmp_path):
    from tests.kernels.gpu.simulation import Recording

    settings = {"model__dtype": "bfloat16", "model__kernels": "exact"}
    save_tiny_model(tmp_path, "qwen3", **SHAPE)
    learner = learner_of(tmp_path, **settings)
    served = ServedModel(config_of(tmp_path, generator__parallel__tensor=2, **settings), tiny_tokenizer())
    replays = []
    for _ in range(2):
        before = Recording.replays
        served.engine.add(Request(Tokens(PROMPT), 2, 0, Sampling(5)))
        ((_, samples),) = served.engine.step()
        replays.append(Recording.replays - before)
        assert largest_gap(learner, [samples], 1.0) == 0.0

        served.engine.clear(math.inf)
        for weight in learner.policy.model.parameters():
            weight.data.mul_(1.1)
        served.load(learner.weights("trained"))
    assert replays == [3, 4]  # the prompt's pass gives the first token, and only the first batch has to capture
