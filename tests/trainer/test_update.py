import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tandem import TandemError, load_config
from tandem.config.schema import OptimizerConfig
from tandem.model import head
from tandem.model.lora import add_adapters
from tandem.model.packing import pack
from tandem.model.reference import reference_for
from tandem.trainer.learner import Learner
from tandem.trainer.schedule import Schedule
from tandem.trainer.update import Trainer
from tandem.trl.models import reference as own_reference
from tandem.types import TrainRow, flatten, select
from tests.support import (
    gradient_of,
    padded_logprobs,
    policy_of,
    random_trees,
    relative_error,
    set_advantage,
    tiny_model,
    tiny_tokenizer,
    updates,
)

SHAPES = [(13, [7, 1, 19, 4]), (2, [5, 11, 3, 8]), (29, [2, 2, 16, 9])]


def learner_of(model, kernels="auto", **overrides):
    settings = {
        "model.kernels": kernels,
        "rollout.temperature": 0.8,
        "optimizer.max_grad_norm": 0.0,
        "optimizer.lr": 0.0,
    }
    config = load_config(
        {"model": {"name": "tiny"}}, settings | {key.replace("__", "."): value for key, value in overrides.items()}
    )
    learner = Learner(config, tiny_tokenizer(), model)
    learner.begin_training(total_updates=10)
    return learner


def plain_dapo_backward(model, groups):
    samples = flatten(groups)
    terms = zip(samples, padded_logprobs(model, groups, 0.8), strict=True)
    total = sum(
        -(torch.tensor(sample.advantages, dtype=torch.float64) * logprobs[sample.sampled])[sample.loss_mask].sum()
        for sample, logprobs in terms
    )
    (total / sum(sum(sample.loss_mask) for sample in samples)).backward()


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_gradient_is_the_plain_one_whatever_the_micro_batch(model_type, checkpointing):
    model, groups = tiny_model(model_type, head_dim=16, tie_word_embeddings=True), random_trees(0, SHAPES)
    set_advantage(groups[0][0], 0.0)
    groups[1][1].loss_mask = [False] * 11
    groups[2][2].loss_mask[3:9] = [False] * 6
    plain = copy.deepcopy(model).double()
    plain_dapo_backward(plain, groups)
    for budget in (1, 25, 47, 100, 10_000):
        learner = learner_of(model, trainer__micro_batch_tokens=budget, trainer__activation_checkpointing=checkpointing)
        (metrics,) = updates(learner, groups)
        assert relative_error(gradient_of(model), gradient_of(plain)) < 1e-5
        assert metrics["grad_norm"] == pytest.approx(float(gradient_of(plain).norm()), rel=1e-5)


@pytest.mark.parametrize("model_type", ["llama", "bloom"], ids=["packed", "unpacked"])
def test_tokens_that_were_not_sampled_get_no_logits_no_loss_and_no_part_in_the_gap(model_type):
    model, groups = tiny_model(model_type), random_trees(0, SHAPES)
    plain, learner = copy.deepcopy(model).double(), learner_of(model, algorithm__mismatch_correction="none")
    assert learner.backend.packed == (model_type == "llama")
    for sample, logprobs in learner.logprobs(groups, 0.8).items():
        sample.logprobs["sampler"] = logprobs
    for group, index, unsampled in ((0, 2, range(5, 12)), (1, 1, range(3)), (2, 2, [1, 14, 15])):
        old = groups[group][index]
        row = groups[group][index] = TrainRow(old.prompt, old.ids, [at not in unsampled for at in range(len(old.ids))])
        row.logprobs["sampler"], row.advantages = map(row.where_sampled, (old.logprobs["sampler"], old.advantages))
    sampled = sum(len(sample.ids) for sample in flatten(groups)) - 13

    rows = []
    with model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits[..., 0].numel())):
        (metrics,) = updates(learner, groups)
    plain_dapo_backward(plain, groups)
    assert sum(rows) == metrics["logprob_gap/tokens"] == sampled
    assert metrics["logprob_gap/max"] <= (0.0 if learner.backend.kernels.EXACT else 1e-5)
    assert relative_error(gradient_of(model), gradient_of(plain)) < 1e-5


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_samples_without_advantage_are_skipped_only_without_kl(beta):
    learner, groups = learner_of(tiny_model(), algorithm__beta=beta), random_trees(0, SHAPES)
    for sample in [*groups[0], groups[1][2]]:
        set_advantage(sample, 0.0)
    updates(learner, groups)
    assert learner.policy.tokens_processed == len(pack(select(groups, lambda sample: sample.advantages[0] or beta)))


@pytest.mark.parametrize("loss", ["bnpo", "luspo", "vespo"])
def test_entropy_options_do_not_depend_on_the_micro_batch(loss):
    model, groups, found = tiny_model(), random_trees(0, SHAPES), []
    groups[1][1].loss_mask = [False] * 11
    settings = {"algorithm__loss": loss, "algorithm__entropy_coef": 0.3, "algorithm__top_entropy_quantile": 0.4}
    for budget in (1, 10_000):
        (metrics,) = updates(learner_of(model, trainer__micro_batch_tokens=budget, **settings), groups)
        found.append((gradient_of(model), metrics))
    assert relative_error(found[0][0], found[1][0]) < 1e-5 and found[0][1] == pytest.approx(found[1][1], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "gap", "is_once"),
    [
        ({}, 0.0, True),
        ({"algorithm__importance_sampling_level": "sequence", "algorithm__entropy_coef": 0.3}, 0.0, True),
        ({"algorithm__loss": "vespo", "algorithm__beta": 0.1}, 0.0, True),
        ({"algorithm__iterations": 2, "algorithm__epsilon": 0.01, "algorithm__beta": 0.1}, 0.0, True),
        ({"kernels": "stock", "algorithm__mismatch_correction": "token_truncate"}, 0.3, True),
        ({"algorithm__iterations": 2, "algorithm__importance_sampling_level": "sequence"}, 0.0, False),
        ({"algorithm__beta": 0.1}, 0.3, False),  # the prediction is wrong
    ],
)
def test_the_head_runs_once_and_gives_the_gradient_that_recomputing_it_does(settings, gap, is_once, monkeypatch):
    for name in ("LOGITS_AT_ONCE", "STOCK_LOGITS_AT_ONCE", "MIN_CHUNK_ROWS"):
        monkeypatch.setattr(head, name, 10)

    def run():
        model, groups, rows = tiny_model(tie_word_embeddings=True), random_trees(0, SHAPES), []
        learner = learner_of(model, optimizer__lr=0.01, **settings)
        for sample, logprobs in learner.logprobs(groups, 0.8).items():
            sample.logprobs["sampler"] = [value - gap for value in logprobs]
        with model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits[..., 0].numel())):
            metrics = updates(learner, groups)
        assert metrics[0]["logprob_gap/max"] == pytest.approx(gap, abs=1e-5 * gap)
        return gradient_of(model), sum(rows) / len(metrics) / metrics[0]["logprob_gap/tokens"]

    gradient, passes = run()
    monkeypatch.setattr(Trainer, "_expected_gradient", lambda *_: None)
    expected, more_passes = run()
    assert (passes == 1) == is_once and more_passes > 1.8
    assert relative_error(gradient, expected) <= (1e-5 if gap else 0)


def test_the_gap_is_measured_and_not_copied():
    learner, groups = learner_of(tiny_model()), random_trees(0, SHAPES)
    for sample, logprobs in learner.policy.row_logprobs(groups, 0.8, 50).items():
        sample.logprobs["sampler"] = logprobs
    assert updates(learner, groups)[0]["logprob_gap/max"] == 0.0
    groups[2][3].logprobs["sampler"][4] += 0.25
    assert updates(learner, groups)[0]["logprob_gap/max"] == 0.25


def test_steps_match_pytorchs_adamw_with_clipping_even_when_one_has_nothing_to_learn():
    model = tiny_model()
    plain = copy.deepcopy(model)
    settings = {
        "lr": 1e-2,
        "eps": 1e-3,
        "weight_decay": 0.5,
        "max_grad_norm": 0.1,
        "warmup_steps": 2,
        "schedule": "cosine",
    }
    learner = learner_of(model, **{f"optimizer__{key}": value for key, value in settings.items()})
    matrices, vectors = ([p for p in plain.parameters() if p.ndim == axes] for axes in (2, 1))
    adamw = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 1e-2, eps=1e-3, weight_decay=0.5
    )
    schedule = transformers.get_cosine_schedule_with_warmup(adamw, 2, 10)
    for step in range(5):
        groups = random_trees(step, SHAPES)
        for sample in flatten(groups) if step == 3 else ():
            set_advantage(sample, 0.0)
        (metrics,) = updates(learner, groups)
        assert metrics["logprob_gap/tokens"] > 0 and (metrics["grad_norm"] > 0.1) == (step != 3)
        adamw.zero_grad()
        plain_dapo_backward(plain, groups)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        adamw.step()
        schedule.step()
    assert max((a - b).abs().max() for a, b in zip(model.parameters(), plain.parameters(), strict=True)) < 1e-6


@given(st.sampled_from(["constant", "linear", "cosine"]), st.integers(0, 12), st.integers(1, 20))
def test_schedules_match_transformers(schedule, warmup, total):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    theirs = transformers.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, total)
    config = OptimizerConfig(lr=0.5, schedule=schedule, warmup_steps=warmup)
    for done in range(total):
        assert Schedule(config, total).rate(done) == pytest.approx(0.5 * theirs.lr_lambdas[0](done))


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    model, groups = tiny_model(), random_trees(0, SHAPES)
    learner, before = learner_of(model, optimizer__lr=0.1), copy.deepcopy(model.state_dict())
    set_advantage(groups[0][0], 1e300)
    with pytest.raises(TandemError, match="not finite"):
        updates(learner, groups)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not learner.ranks.local.optimizer.adamw.state


def test_on_stock_kernels_the_ratio_is_against_the_trainers_own_log_probabilities():
    learner = learner_of(tiny_model(), "stock", algorithm__iterations=2, algorithm__epsilon=1e-4)
    first, second = updates(learner, random_trees(0, SHAPES))  # the generator's are far off, and the weights stay
    assert first["logprob_gap/max"] > 1 and "logprob_gap/max" not in second
    assert first["clip_ratio/region_mean"] == second["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize("adapters", [None, "new", "trained"])
def test_the_reference_stays_the_starting_model(adapters):
    model, groups = tiny_model(), random_trees(0, SHAPES)
    if adapters:
        model = add_adapters(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=adapters == "new"), 0
        )
    learner = learner_of(model, optimizer__lr=0.01)
    own_model = own_reference(model, new_adapters=False) if adapters else None
    reference, start = reference_for(learner.policy, own_model), learner.policy.row_logprobs(groups, 0.8, 50)
    updates(learner, groups)
    assert reference.row_logprobs(groups, 0.8, 30) == start != learner.policy.row_logprobs(groups, 0.8, 50)
    assert (next(reference.model.parameters()) is next(model.parameters())) == (adapters == "new")


def test_the_reference_of_adapters_runs_on_another_thread_in_the_middle_of_a_pass():
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    policy, groups = policy_of(add_adapters(tiny_model(), adapters, 0)), random_trees(0, SHAPES)
    reference, undisturbed = reference_for(policy), policy.logprobs(groups, 0.8)

    found = {}

    def run_it_meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor() as pool:
            found.update(pool.submit(reference.row_logprobs, groups, 0.8, 30).result())

    hook = policy.model.get_base_model().model.layers[1].register_forward_pre_hook(run_it_meanwhile)
    assert torch.equal(policy.logprobs(groups, 0.8), undisturbed)
    base = policy_of(tiny_model()).row_logprobs(groups, 0.8, 30)
    assert found == base
