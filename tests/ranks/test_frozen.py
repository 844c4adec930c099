"""A base in 16 or 4 bits on several ranks, against one process."""

import math

import pytest
import torch

from tandem.kernels.compact import raw, stored
from tandem.model.sharding.weights import local
from tandem.servers.serve.model import ServedModel
from tests.ranks.conftest import UNEVEN
from tests.ranks.pool import config_of, learner_of, on_every_rank
from tests.ranks.test_generation import REQUESTS, plain
from tests.ranks.test_gradients import EVERYTHING, STEPS, compare_with_one_process
from tests.support import generate, random_trees, tiny_model, tiny_tokenizer

QLORA = {"lora__rank": 3, "model__quantize": "nf4"}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    tiny_model("qwen3", **UNEVEN, hidden_size=64, tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def frozen_bytes(worker):
    weights = worker.models.get("reference", worker.policy).sharded.parameters.values()
    return sum(raw(stored(local(weight))).nbytes for weight in weights if not weight.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ({"shard": 3}, {"lora__rank": 3}),
        ({"shard": 2, "tensor": 2}, EVERYTHING),
        ({"tensor": 2}, {"lora__rank": 3}),
        ({"replicas": 2, "tensor": 2}, QLORA | EVERYTHING),
    ],
    ids=["shard", "reference", "tensor", "nf4"],
)
def test_ranks_divide_the_stored_bytes_and_compute_what_one_process_does(ranks, narrow, tmp_path, layout, settings):
    with ranks(math.prod(layout.values())):
        compare_with_one_process(narrow, layout, STEPS[:2], **settings)
        learners = {"many": learner_of(narrow, layout, **settings), "one": learner_of(narrow, **settings)}
        for name, learner in learners.items():
            learner.begin_training(1)
            learner.save_model(tmp_path / name)
        share = frozen_bytes(learners["one"].ranks.local) / layout.get("shard", 1) / layout.get("tensor", 1)
        assert max(on_every_rank(learners["many"], frozen_bytes)) == pytest.approx(share, rel=0.1)
        samples = [plain(generate(learner.shared_generator(), REQUESTS)) for learner in learners.values()]
    assert samples[0] == samples[1]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in learners}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("degree", [1, 2])
def test_a_server_quantizes_to_the_bits_of_the_trainer(ranks, narrow, degree):
    expected = plain(generate(learner_of(narrow, **QLORA).shared_generator(), REQUESTS))
    assert expected != plain(generate(learner_of(narrow, lora__rank=3).shared_generator(), REQUESTS))
    with ranks(2):
        served = ServedModel(config_of(narrow, generator__parallel__tensor=degree, **QLORA), tiny_tokenizer())
        assert plain(generate(served.engine, REQUESTS)) == expected


def test_gathering_in_bfloat16_moves_half_and_changes_no_bit(ranks, tied):
    groups = random_trees(0, [(13, [7])])
    settings = {"model__dtype": "bfloat16", "trainer__cpu_offload": True}
    with ranks(3):
        learner = learner_of(tied, {"shard": 3}, **settings)
        seen = {}
        for name in ("mlp.up_proj", "input_layernorm"):
            layer = learner.policy.model.model.layers[0].get_submodule(name)
            layer.register_forward_pre_hook(lambda layer, _, name=name: seen.update({name: stored(layer.weight).dtype}))
        found = learner.logprobs(groups, 0.8)
    assert seen == {"mlp.up_proj": torch.bfloat16, "input_layernorm": torch.float32}
    assert found == learner_of(tied, model__dtype="bfloat16").logprobs(groups, 0.8)
