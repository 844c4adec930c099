"""The built-in generator on several ranks: beside a trainer, and in a server."""

import math

import pytest
import torch

from tandem.errors import TandemError
from tandem.kernels.compact import stored
from tandem.servers.serve.model import ServedModel
from tandem.turns import tree_of
from tandem.types import Request, Sampling, Tokens
from tests.ranks.pool import assembled, config_of, learner_of, on_every_rank
from tests.ranks.test_gradients import layout_name
from tests.ranks.test_weights import train, trained
from tests.support import generate, largest_gap, save_tiny_model, set_advantage, tiny_tokenizer, updates

pytestmark = pytest.mark.slow

REQUESTS = [
    Request(Tokens(list(range(4, 4 + length))), 3, length, Sampling(12, 0.8, stop=("a", "b")))
    for length in (1, 7, 13, 2, 5)
]


def plain(groups):
    return [[vars(sample) for sample in group] for group in groups]


def copy_weights(source, target):
    for name, weight in assembled(source).items():
        target.policy.sharded.assign(name, weight)


def generator_bytes(worker):
    own = {weight.data_ptr() for weight in worker.policy.model.parameters() if type(weight) is torch.nn.Parameter}
    weights = map(stored, worker.counted_policies[-1].model.parameters())
    return sum(weight.nbytes for weight in weights if weight.is_contiguous() and weight.data_ptr() not in own)


@pytest.mark.parametrize(
    ("layout", "degree", "adapters", "share"),
    [
        ({"replicas": 3}, 1, False, 0),
        ({"sequence": 2}, 1, True, 0),
        ({"replicas": 2, "tensor": 2}, 2, False, 0),
        ({"shard": 2}, 1, False, 1),
        ({"tensor": 2}, 1, False, 1),
        ({"shard": 4}, 2, True, 1 / 2),
        ({"replicas": 2, "sequence": 2}, 4, False, 1 / 4),
    ],
    ids=layout_name,
)
def test_a_shared_generator_samples_what_one_process_does(ranks, tied, layout, degree, adapters, share):
    settings = {"lora__rank": 2} if adapters else {}
    one = learner_of(tied, **settings)
    whole = sum(weight.nbytes for weight in one.policy.model.parameters())
    with ranks(math.prod(layout.values())):
        learner = trained(tied, layout, (), generator__parallel__tensor=degree, **settings)
        generators = [learner.shared_generator(), one.shared_generator()]
        for version in range(2):
            copy_weights(learner, one)
            for generator in generators:
                generator.publish(version)
            before = learner.count_tokens_processed()
            samples, expected = (generate(generator, REQUESTS) for generator in generators)
            assert plain(samples) == plain(expected) and learner.count_tokens_processed() > before
            assert max(on_every_rank(learner, generator_bytes)) == pytest.approx(share * whole, rel=0.15)

            groups = list(map(tree_of, samples))
            for index, group in enumerate(groups):
                for row in group:
                    set_advantage(row, index - 1.5 if row is group[0] else 0.0)
            freed = []
            for generator in generators:
                generator.sleep()
            watch = lambda freed=freed: freed.extend(on_every_rank(learner, generator_bytes))  # noqa: E731
            (metrics,) = updates(learner, groups, watch, version=version)
            assert metrics["logprob_gap/max"] == 0.0 and not any(freed)
        assert generate(generators[0], []) == []


def test_in_bfloat16_the_copy_takes_half(ranks, tied):
    with ranks(2):
        learner = learner_of(tied, {"shard": 2}, model__dtype="bfloat16")
        whole = 4 * sum(map(math.prod, learner.weight_shapes("trained").values()))
        samples = generate(learner.shared_generator(), REQUESTS)
        assert whole / 2 < max(on_every_rank(learner, generator_bytes)) < whole * 0.55
        assert largest_gap(learner, samples, 0.8) <= 0.1


@pytest.mark.parametrize("adapters", [{}, {"lora__rank": 2}], ids=["full", "lora"])
def test_a_tensor_parallel_server_has_the_bits_of_the_trainer(ranks, tied, adapters):
    learner = trained(tied, **adapters)
    with ranks(4):
        served = ServedModel(config_of(tied, generator__parallel__tensor=4, **adapters), tiny_tokenizer())
        assert served.shapes == learner.weight_shapes("trained")
        generator = served.engine
        for step in (1, 2):
            expected = plain(generate(learner.shared_generator(), REQUESTS))
            assert plain(generate(generator, REQUESTS)) != expected
            served.load(learner.weights("trained"))
            assert plain(generate(generator, REQUESTS)) == expected
            train(learner, [step])
        with pytest.raises(TandemError, match="no weight lm_head"):
            served.load([("lm_head", torch.zeros(1))])


def test_a_tensor_parallel_server_of_a_model_that_runs_unpacked(ranks, tmp_path):
    save_tiny_model(tmp_path, "llama4_text", num_local_experts=2, intermediate_size_mlp=32, head_dim=8)
    learner = learner_of(tmp_path)
    with ranks(2):
        served = ServedModel(config_of(tmp_path, generator__parallel__tensor=2), tiny_tokenizer())
        assert not served.policy.backend.packed
        samples = generate(served.engine, REQUESTS)
    expected = generate(learner.shared_generator(), REQUESTS)
    assert [sample.ids for group in samples for sample in group] == [sample.ids for own in expected for sample in own]
