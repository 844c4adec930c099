"""Every layout against one process, from the same weights and samples."""

import math

import pytest
import torch

from tandem.types import flatten
from tests.model.mixtures import MIXTURES
from tests.ranks.pool import assembled, flat, learner_of
from tests.support import gradient_of, random_trees, relative_error, save_tiny_model, set_advantage, updates

pytestmark = pytest.mark.slow

FIVE_PROMPTS = [(13, [7, 1, 19]), (2, [5, 11, 3]), (29, [2, 2, 17]), (1, [31, 13, 2]), (7, [23, 5, 3])]
STEPS = [
    FIVE_PROMPTS,
    [(1, [1])],  # one token: shorter than any sequence degree, and most ranks have nothing
    [(3, [2, 5])],  # without advantages, so that nobody has anything
    [(263, [2, 281]), (2, [3])],  # several stripes, and unequal numbers of micro-batches
]
AXES = ("replicas", "shard", "sequence", "tensor")
# Three ranks have a first, a middle and a last one, and divide nothing evenly. The pairs have each axis with two.
ALONE = [{"replicas": 3}, {"shard": 3}, {"sequence": 3}, {"tensor": 4}]
PAIRS = [{first: 2, second: 2} for index, first in enumerate(AXES) for second in AXES[index + 1 :]]
EVERYTHING = {"algorithm__beta": 0.3, "trainer__activation_checkpointing": True, "algorithm__loss": "grpo"}


def layout_name(layout):
    return "-".join(f"{axis}{size}" for axis, size in layout.items()) if isinstance(layout, dict) else None


def compare_with_one_process(folder, layout, steps=STEPS, exact=True, **settings):
    many = learner_of(folder, layout, **settings)
    one = learner_of(folder, **{key: value for key, value in settings.items() if "offload" not in key})
    for learner in (many, one):
        learner.begin_training(10)
    assert torch.equal(flat(many), flat(one)) and many.backend == one.backend and exact == one.backend.kernels.EXACT
    for step, shapes in enumerate(steps):
        groups, seen = random_trees(step, shapes), []
        for sample, logprobs in one.logprobs(groups, 0.8).items():
            sample.logprobs["sampler"] = logprobs
            set_advantage(sample, sample.advantages[0] * (step != 2))
        if one.config.algorithm.beta:
            one.add_logprobs("reference", groups)
            expected = [sample.logprobs["reference"] for sample in flatten(groups)]
            many.add_logprobs("reference", groups)
            assert not exact or [sample.logprobs["reference"] for sample in flatten(groups)] == expected

        (wanted,) = updates(one, groups, lambda seen=seen: seen.append(gradient_of(one.policy.model)))
        (got,) = updates(many, groups, lambda seen=seen: seen.append(flat(many, "gradient")))
        assert relative_error(seen[1], seen[0]) < 1e-5 if seen[0].any() else not seen[1].any()
        assert got.pop("logprob_gap/max") <= (0.0 if exact else 1e-4)
        assert got == pytest.approx({name: wanted[name] for name in got}, rel=1e-5, abs=1e-5)
        for name, weight in assembled(many).items():
            assert (one.policy.model.get_parameter(name) - weight).abs().max() < 1e-5
            one.policy.sharded.assign(name, weight)


def with_adapters(layouts):
    return [pytest.param(layout, {"lora__rank": 3}, id=f"{layout_name(layout)}-lora") for layout in layouts]


def without_adapters(layouts):
    return [pytest.param(layout, {}, id=f"{layout_name(layout)}-full") for layout in layouts]


# Each pair trains all weights in one of these two tests, and adapters in the other.
@pytest.mark.parametrize(("layout", "adapters"), without_adapters(ALONE + PAIRS[1::2]) + with_adapters(PAIRS[::2]))
def test_every_rank_has_the_gradient_of_one_process_and_no_gap(ranks, tied, layout, adapters):
    with ranks(math.prod(layout.values())):
        compare_with_one_process(tied, layout, **adapters)


@pytest.mark.parametrize(("layout", "adapters"), without_adapters(PAIRS[::2]) + with_adapters(PAIRS[1::2]))
def test_with_kl_and_activation_checkpointing(ranks, tied, layout, adapters):
    with ranks(4):
        compare_with_one_process(tied, layout, **EVERYTHING, **adapters)


@pytest.mark.parametrize("layout", [{"shard": 2, "sequence": 2}, {"replicas": 2, "tensor": 2}], ids=layout_name)
def test_means_and_quantiles_are_over_the_whole_update(ranks, tied, layout):
    settings = {"algorithm__loss": "bnpo", "algorithm__entropy_coef": 0.3, "algorithm__top_entropy_quantile": 0.4}
    with ranks(4):
        compare_with_one_process(tied, layout, STEPS[:3], **settings)


def test_a_moving_reference_is_mixed_and_saved_in_shards(ranks, tied, tmp_path):
    settings = {"algorithm__beta": 0.3, "algorithm__sync_ref_model": True, "algorithm__ref_model_sync_steps": 1}
    groups = random_trees(0, FIVE_PROMPTS)

    def reference(learner):
        learner.add_logprobs("reference", groups)
        return torch.tensor([value for sample in flatten(groups) for value in sample.logprobs["reference"]])

    with ranks(4):
        many, one, resumed = (
            learner_of(tied, layout, **settings) for layout in ({"shard": 2, "tensor": 2}, None, None)
        )
        for learner in (many, one, resumed):
            learner.begin_training(10)
        start = reference(many)
        for learner in (many, one):
            updates(learner, groups)
        many.save_state(tmp_path)
        moved = reference(many)
    resumed.load_state(tmp_path, 1)
    assert torch.equal(reference(resumed), moved)
    assert (reference(one) - moved).abs().max() < 1e-4 and (moved - start).abs().max() > 1e-2


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens", "down_proj"]], ids="+".join)
def test_adapters_outside_the_layers(ranks, tied, targets):
    with ranks(4):
        settings = {"lora__rank": 1, "lora__target_modules": targets, "model__kernels": "stock"}
        compare_with_one_process(tied, {"shard": 2, "tensor": 2}, STEPS[:2], exact=False, **settings)


def test_with_weights_in_host_memory(ranks, tied):
    """FSDP's side of it. The optimizer's differs only beside a GPU, and tests/trainer/test_offload.py has that."""
    with ranks(2):
        compare_with_one_process(tied, {"shard": 2}, STEPS[:2], trainer__cpu_offload=True, algorithm__beta=0.1)


NINE_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
WINDOWED = {"head_dim": 16, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("model_type", "layout", "options", "exact"),
    [
        ("llama", {"sequence": 4}, NINE_HEADS, True),
        ("llama", {"tensor": 3}, NINE_HEADS | {"intermediate_size": 601}, True),
        ("gemma3_text", {"sequence": 2, "tensor": 2}, WINDOWED, True),
        ("phi3", {"tensor": 2}, {}, True),
        ("olmo2", {"tensor": 2}, {}, True),
        ("gpt_neox", {"shard": 2, "tensor": 2}, {}, True),
        ("gpt2", {"shard": 2, "sequence": 2}, {}, True),
        ("mixtral", {"shard": 2, "tensor": 2}, {"num_local_experts": 3}, True),
        ("mixtral", {"sequence": 2}, {"num_local_experts": 3}, True),
        ("bloom", {"shard": 3}, {}, False),
    ],
    ids=lambda value: layout_name(value) if isinstance(value, dict) and value.keys() <= set(AXES) else None,
)
def test_other_architectures(ranks, tmp_path, model_type, layout, options, exact):
    save_tiny_model(tmp_path, model_type, **options)
    with ranks(math.prod(layout.values())):
        compare_with_one_process(tmp_path, layout, STEPS[:2], exact)


@pytest.mark.parametrize("adapters", [{}, {"lora__rank": 2}], ids=["full", "lora"])
def test_sharded_experts_beside_a_divided_shared_one(ranks, tmp_path, adapters):
    save_tiny_model(tmp_path, "qwen2_moe", **MIXTURES["qwen2_moe"])
    with ranks(4):
        compare_with_one_process(tmp_path, {"shard": 2, "tensor": 2}, STEPS[:2], **EVERYTHING, **adapters)


def test_several_updates_on_stock_kernels_take_their_ratio_from_all_ranks(ranks, tied):
    settings = {"model__kernels": "stock", "algorithm__iterations": 2, "algorithm__updates_per_batch": 2}
    groups, results = random_trees(0, FIVE_PROMPTS), []
    with ranks(4):
        for layout in ({"shard": 2, "sequence": 2}, None):
            learner = learner_of(tied, layout, **settings)
            learner.begin_training(4)
            results.append(updates(learner, groups))
    assert len(results[0]) == 4 and results[0] == [pytest.approx(update, rel=1e-3) for update in results[1]]


def test_bfloat16_stays_close(ranks, tied):
    groups, norms = random_trees(0, FIVE_PROMPTS), []
    with ranks(4):
        for layout in ({"sequence": 2, "tensor": 2}, {"shard": 4}, None):
            learner = learner_of(tied, layout, model__dtype="bfloat16")
            learner.begin_training(1)
            norms += [update["grad_norm"] for update in updates(learner, groups)]
    assert norms == pytest.approx(norms[-1:] * 3, rel=0.02)
