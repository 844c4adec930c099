"""Tandem trains first. The real TRL then replays its samples, and starts each update from the same weights."""

import copy
from dataclasses import dataclass, field

import datasets
import peft
import pytest
import torch
import transformers
import trl

import tandem
from tandem.types import samples_of
from tests.images import families
from tests.support import relative_error, tiny_model, tiny_tokenizer
from tests.trl.cases import ROWS, SMALL_RUN, spread

TOLERANCE = 1e-5
LOSSES = ["grpo", "dapo", "dr_grpo", "cispo", "sapo"]
# Two batches with mu = 2, and a rate at which one update moves many ratios past their bounds.
BITING = {
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "num_iterations": 2,
    "max_steps": 4,
    "max_completion_length": 32,
    "temperature": 0.9,
    "learning_rate": 2e-3,
    "max_grad_norm": 0.0,
}
SEQUENCE = {"importance_sampling_level": "sequence", "epsilon": 0.05, "learning_rate": 2e-4}  # or all are clipped
# TRL takes some means over each micro-batch, and Tandem over the update.
ONE_PASS = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
VESPO = {"loss_type": "vespo", "learning_rate": 2e-4, "vespo_k_neg": 2.5, "vespo_lambda_pos": 1.5}
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 1e9, "mode": "max"},  # so no score improves on the first
    "metric_for_best_model": "eval_completions/mean_length",
}
CASES = {
    **{loss: {"loss_type": loss} for loss in LOSSES},
    **{f"{loss}-kl": {"loss_type": loss, "beta": 0.3} for loss in LOSSES},
    "mu-1": {"num_iterations": 1, "beta": 0.3, "max_steps": 2},
    "kl-without-correction": {"beta": 0.3, "use_bias_correction_kl": False},
    "sequence": SEQUENCE | {"loss_type": "grpo"},
    "sequence-kl": SEQUENCE | {"beta": 0.3},
    "sequence-sapo": {"loss_type": "sapo", "importance_sampling_level": "sequence", "sapo_temperature_neg": 3.0},
    "asymmetric": {"epsilon": 0.1, "epsilon_high": 0.28},
    "delta": {"epsilon_high": 0.05, "delta": 1.1},
    "batch-scaling": {"scale_rewards": "batch"},
    "no-scaling": {"scale_rewards": False},
    **{f"masked-{loss}": {"loss_type": loss, "mask_truncated_completions": True, "beta": 0.3} for loss in LOSSES[:3]},
    **{f"two-updates-{loss}": {"loss_type": loss, "steps_per_generation": 4} for loss in LOSSES[:3]},
    "bnpo": ONE_PASS | {"loss_type": "bnpo", "steps_per_generation": 2, "beta": 0.3},
    "luspo": SEQUENCE | {"loss_type": "luspo", "beta": 0.3},
    "three-updates": {"generation_batch_size": 36, "num_iterations": 1, "beta": 0.3},
}


@dataclass
class Record:
    samples: list = field(default_factory=list)  # for each batch
    advantages: list = field(default_factory=list)
    gradients: list = field(default_factory=list)  # for each update
    weights: list = field(default_factory=list)  # after each update
    history: list = field(default_factory=list)

    def logged(self, name):
        return [line[name] for line in self.history if name in line]


def trained(model):
    return [weight for name, weight in model.named_parameters() if weight.requires_grad and ".ref." not in name]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def run_tandem(arguments, options):
    record, trainer = Record(), tandem.GRPOTrainer(args=tandem.GRPOConfig(**options), **arguments)

    class Recorder(tandem.Callback):
        def on_update(self, state, metrics):
            record.gradients.append(flat(weight.grad for weight in trained(trainer.model)))
            record.weights.append(flat(trained(trainer.model)))

        def on_step(self, state, metrics, groups):
            record.samples.append([(group.prompt.ids, sample) for group in groups for sample in group.samples])
            record.advantages += [sample.advantage for sample in samples_of(groups)]

    trainer.add_callback(Recorder)
    trainer.train()
    record.history = trainer.state.log_history
    return record


def run_trl(arguments, options, ours):
    record, batches = Record(), iter(ours.samples)

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            if not self.model.training:
                return [[5, 2]] * len(prompt_ids), None, None
            record.samples.append(prompt_ids)
            return [sample.ids for _, sample in next(batches)], None, None

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            record.advantages += batch["advantages"].tolist()
            return batch

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            record.gradients.append(flat(weight.grad for weight in trained(model)))

        def on_step_end(self, args, state, control, model, **_):
            record.weights.append(flat(trained(model)))
            # Adam amplifies rounding, so two free runs would drift apart.
            torch.nn.utils.vector_to_parameters(ours.weights[state.global_step - 1].clone(), trained(model))

    args = trl.GRPOConfig(**options, use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True)
    trainer = Replaying(args=args, callbacks=[Recorder()], **arguments)
    trainer.train()
    record.history = trainer.state.log_history
    return record


@pytest.fixture
def run_both(tmp_path, model_dir, monkeypatch):
    # TRL deals a batch's samples to its updates at random, and Tandem in order.
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)

    def run(options, rows=ROWS * 4, **arguments):
        tokenizer = tiny_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token  # TRL takes a last token that is padding for an end
        data = datasets.Dataset.from_list(rows)
        defaults = {"model": model_dir, "reward_funcs": spread, "processing_class": tokenizer}
        arguments = defaults | {"train_dataset": data, "eval_dataset": data.select([0])} | arguments
        options = {"output_dir": str(tmp_path), "logging_steps": 1, "shuffle_dataset": False} | options
        ours = run_tandem(copy.deepcopy(arguments), options)
        return ours, run_trl(arguments, options, ours)

    return run


@pytest.fixture
def compare(run_both, record_property):
    def check(options, **arguments):
        options = BITING | ({"epsilon_high": 1.2} if options.get("loss_type") == "cispo" else {}) | options
        ours, theirs = run_both(options, **arguments)
        assert [[prompt for prompt, _ in batch] for batch in ours.samples] == theirs.samples
        errors = {
            "advantage": largest_difference(ours.advantages, theirs.advantages),
            "loss": largest_difference(ours.logged("loss"), theirs.logged("loss")),
            "gradient": max(relative_error(*pair) for pair in zip(ours.gradients, theirs.gradients, strict=True)),
        }
        record_property("errors", errors)
        assert all(error < TOLERANCE for error in errors.values()), errors
        assert_bites(ours, theirs, options)
        return ours, theirs

    return check


def largest_difference(ours, theirs):
    return max(abs(one - other) for one, other in zip(ours, theirs, strict=True))


def assert_bites(ours, theirs, options):
    samples = [sample for _, sample in ours.samples[0]]
    assert len({len(sample.ids) for sample in samples}) >= 4
    assert {sample.finish_reason for sample in samples} == {"stop", "length"}
    assert len(ours.gradients) == options["max_steps"]
    assert set(ours.logged("logprob_gap/max")) == {0.0}
    assert min(gradient.norm() for gradient in ours.gradients) > 1e-3
    if options.get("beta"):
        assert ours.logged("kl")[0] == 0
        assert min(theirs.logged("kl")[1:]) > 1e-4
    if options["max_steps"] > len(ours.samples) and options.get("loss_type") not in ("sapo", "vespo"):
        clipped = "cispo_clip_ratio" if options.get("loss_type") == "cispo" else "clip_ratio/region_mean"
        assert max(ours.logged(clipped)) > 0.01
        assert max(theirs.logged(clipped)) > 0.01


@pytest.mark.parametrize("case", CASES)
def test_advantages_loss_and_gradient_agree(compare, case):
    compare(CASES[case])


def test_a_reference_that_moves(compare):
    options = {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.4}
    compare(options | {"max_steps": 6})


def test_vespo(compare):
    ours, theirs = compare(VESPO | {"beta": 0.3})
    weight = ours.logged("vespo/phi_seq_mean")[3]
    assert all(ours.advantages[12:])  # in that batch, so the mean is over the same samples as TRL's
    assert weight == pytest.approx(theirs.logged("vespo/phi_seq_mean")[3], abs=TOLERANCE) and abs(weight - 1) > 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"entropy_coef": 0.2, "loss_type": "grpo", "mask_truncated_completions": True},
        {"top_entropy_quantile": 0.3, "beta": 0.3},
        {"top_entropy_quantile": 0.5, "entropy_coef": 0.2, "steps_per_generation": 2},
        {"off_policy_mask_threshold": 0.2, "beta": 0.3},
    ],
    ids=["bonus", "quantile", "both", "off-policy"],
)
def test_entropy_and_masks(compare, options):
    def first_group_is_level(completion_ids, **kwargs):  # its samples have no advantage, and count all the same
        return [1.0] * 4 + spread(completion_ids[4:])

    ours, theirs = compare(ONE_PASS | options, reward_funcs=first_group_is_level)
    assert ours.logged("policy_loss") == pytest.approx(theirs.logged("policy_loss"), abs=TOLERANCE)


@pytest.mark.parametrize(
    "scaling",
    [{"scale_rewards": "group"}, {"scale_rewards": "batch"}, {"multi_objective_aggregation": "normalize_then_sum"}],
    ids=["group", "batch", "each"],
)
def test_weighted_rewards_that_do_not_always_apply(compare, scaling):
    def first(completion_ids, **kwargs):
        return [None if index % 4 == 1 else score for index, score in enumerate(spread(completion_ids))]

    def second(completion_ids, **kwargs):
        return [None if index % 8 < 3 else len(ids) / 10 for index, ids in enumerate(completion_ids)]

    ours, _ = compare({"reward_weights": [2.0, -0.5]} | scaling, reward_funcs=[first, second])
    assert 0 < ours.logged("frac_reward_none")[0] < 1


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_new_adapters(compare, beta):
    model = tiny_model()
    adapters = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")
    options = {"beta": beta, "learning_rate": 5e-3}
    ours, _ = compare(options, model=model, peft_config=adapters)
    assert len(ours.gradients[0]) < model.num_parameters(exclude_embeddings=True) / 2
    assert ours.gradients[1].count_nonzero() > 1.5 * ours.gradients[0].count_nonzero()  # B is no longer 0


def test_adapters_that_are_not_zero_at_the_start(compare):
    adapters = peft.LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), adapters)
    assert all(weight.any() for weight in trained(model))
    compare({"beta": 0.3, "learning_rate": 5e-3}, model=model)


def test_chat_prompts(compare):
    compare({}, rows=[{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS])


def test_the_optimizer_takes_the_same_steps(run_both):
    adam = {"adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.5, "max_grad_norm": 0.1}
    ours, theirs = run_both(SMALL_RUN | adam | {"max_steps": 3, "learning_rate": 0.02})
    assert min(ours.logged("grad_norm")) > 0.1
    assert ours.logged("grad_norm") == pytest.approx(theirs.logged("grad_norm"), rel=TOLERANCE)
    assert relative_error(ours.weights[2] - ours.weights[1], theirs.weights[2] - ours.weights[1]) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({}, 9),  # three epochs of three whole batches, with linear decay
        ({"num_train_epochs": 1.5, "num_iterations": 2, "warmup_steps": 0.3, "lr_scheduler_type": "cosine"}, 9),
        ({"num_train_epochs": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 2}, 2),
        ({"num_train_epochs": 2.5, "generation_batch_size": 12, "warmup_steps": 2, "eval_strategy": "epoch"}, 8),
        ({"max_steps": 3, "warmup_steps": 2, "lr_scheduler_type": "constant", "logging_strategy": "epoch"}, 3),
        ({"max_steps": 4, "warmup_steps": 2, "lr_scheduler_type": "constant_with_warmup"}, 4),
        ({"max_steps": 7, "num_iterations": 2, "logging_steps": 3, "eval_strategy": "steps", "eval_on_start": True}, 7),
        ({"max_steps": 5, "logging_steps": 0.4, "logging_first_step": True}, 5),
        ({"max_steps": 4, "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}, 4),
        (PLATEAU | {"max_steps": 5, "num_iterations": 2, "eval_strategy": "steps", "eval_on_start": True}, 5),
    ],
)
def test_updates_rates_logs_and_evaluations_fall_at_the_same_times(run_both, options, updates):
    ours, theirs = run_both(SMALL_RUN | {"max_steps": -1} | options, rows=ROWS)

    def timeline(record):
        return [
            (line["step"], round(line["epoch"], 9), "loss" in line, "eval_reward" in line) for line in record.history
        ]

    assert len(ours.weights) == len(theirs.weights) == updates
    assert timeline(ours) == timeline(theirs)
    assert ours.logged("learning_rate") == pytest.approx(theirs.logged("learning_rate"), rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", [families.smolvlm, families.gemma3])
def test_images_and_a_trained_tower(run_both, tmp_path, family):
    folder = str(family(tmp_path / "vision"))
    rows = [{"prompt": [{"role": "user", "content": "what?"}], "image": families.picture(n)} for n in range(6)]
    options = BITING | {"max_completion_length": 8, "beta": 0.3, "max_steps": 2}
    ours, theirs = run_both(options, rows, model=folder, processing_class=None)
    assert [[prompt for prompt, _ in batch] for batch in ours.samples] == theirs.samples
    assert max(relative_error(*pair) for pair in zip(ours.gradients, theirs.gradients, strict=True)) < TOLERANCE
    assert set(ours.logged("logprob_gap/max")) == {0.0} and min(each.norm() for each in ours.gradients) > 1e-3
