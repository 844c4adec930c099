import pytest
import torch
import transformers

import tandem
from tandem.config.schema import OptimizerConfig
from tandem.trainer.schedule import Schedule
from tandem.trl.translate import native_config
from tests.support import steps, train, weights, write_project

ARGUMENTS = {
    "constant": {"ignored": 1},
    "cosine": {"num_cycles": 1.5},
    "cosine_with_restarts": {"num_cycles": 2},
    "cosine_with_min_lr": {"min_lr": 0.1, "min_lr_rate": None},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.2, "warmup_lr_rate": 0.3},
    "polynomial": {"power": 2.0, "lr_end": 0.01},
    "warmup_stable_decay": {"num_decay_steps": 4, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
    "reduce_lr_on_plateau": {"patience": 1, "factor": 0.5},
    "greedy": {"patience": 1, "mode": "max", "max_lr": 0.9},
}
SCORES = [1, 2, 3, 4, 3, 2, 1, 0, 0, 0, 5, 6]


@pytest.mark.parametrize("name", transformers.SchedulerType)
def test_every_schedule_of_transformers(name):
    options = {"eval_strategy": "steps", "metric_for_best_model": "reward", "max_steps": 12, "warmup_steps": 3}
    arguments = ARGUMENTS.get(name.value)
    args = tandem.GRPOConfig(learning_rate=0.5, lr_scheduler_type=name, lr_scheduler_kwargs=arguments, **options)
    ours = Schedule(native_config(args, "any").optimizer, 12)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    theirs, rates = transformers.get_scheduler(name, optimizer, 3, 12, arguments), set()
    for done, score in enumerate(SCORES):
        assert ours.rate(done) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
        rates.add(ours.rate(done))
        optimizer.step()
        if ours.config.follows_evaluations:
            ours.observe(score)
            theirs.step(score)
        else:
            theirs.step()
    assert len(rates) > 1 or name == "constant"


@pytest.mark.parametrize(
    ("schedule", "arguments", "message"),
    [
        ("cosine_with_min_lr", {}, "min_lr or min_lr_rate should be set"),
        ("linear", {"power": 2}, "unexpected keyword argument 'power'"),
        ("warmup_stable_decay", {}, "num_decay_steps"),
        ("cosine", {"num_cycles": "many"}, "many"),
        ("polynomial", {"lr_end": -1.0}, "would have a rate of -"),
        ("reduce_lr_on_plateau", {"patience": "3"}, "patience"),
    ],
)
def test_mistakes_are_found_before_the_first_update(schedule, arguments, message):
    with pytest.raises(tandem.InputError, match=f"^optimizer.schedule_args: .*{message}"):
        Schedule(OptimizerConfig(schedule=schedule, schedule_args=arguments, warmup_steps=0), 100)


def test_a_schedule_that_follows_evaluations_resumes_exactly(tmp_path):
    project = write_project(tmp_path)
    settings = {
        "optimizer__schedule": "reduce_lr_on_plateau",
        "optimizer__schedule_args": {"patience": 0, "factor": 0.5},
        "optimizer__schedule_metric": "eval/frac_reward_none",  # always 0
        "run__steps": 5,
    }
    with pytest.raises(tandem.InputError, match=r"Set data\.eval and run\.eval_every"):
        train(project, "unevaluated", **settings)
    settings |= {"data__eval": tmp_path / "rows.jsonl", "run__eval_every": 1, "eval__max_prompts": 1}
    whole = train(project, "whole", **settings)
    assert [line["learning_rate"] for line in steps(whole)] == [0.01, 0.01, 0.005, 0.0025, 0.00125]

    class Crash(tandem.Callback):
        def on_eval(self, state, metrics, groups):
            if state.step == 3:
                raise tandem.TandemError("crash")

    with pytest.raises(tandem.TandemError, match="crash"):
        train(project, python={"callbacks": [Crash()]}, **settings)
    assert weights(train(project, **settings)) == weights(whole)
