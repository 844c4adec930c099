"""The lag schedule and its mathematics, with the generator in-process."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import tandem
from tests.support import as_trees, padded_logprobs, rollouts, steps, train, weights


@pytest.mark.parametrize("lag", [1, 2])
def test_step_k_trains_on_samples_of_version_k_minus_1_minus_lag(project, lag):
    settings = {"rollout__max_lag": lag, "generator__placement": "shared", "algorithm__epsilon": 0.05}
    result = train(project, run__steps=5, **settings)
    models = [
        project.parent / "tiny",
        *(train(project, f"{n}", run__steps=n, **settings).model_dir for n in range(1, 5)),
    ]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in models]
    on_policy = train(project, "on-policy", run__steps=5)

    for step, metrics in enumerate(steps(result), 1):
        lines, version = rollouts(result, step), max(0, step - 1 - lag)
        assert {line["weight_version"] for line in lines} == {version}
        assert [line["source"] for line in lines] == [line["source"] for line in rollouts(on_policy, step)]
        sampled = torch.tensor([value for line in lines for value in line["logprobs"]])
        assert (torch.cat(padded_logprobs(models[version], as_trees(lines), 1.0)) - sampled).abs().max() < 1e-4
        assert (metrics["logprob_gap/max"], bool(metrics["logprob_gap/tokens"])) == (
            (0, True) if step == 1 else (None, False)
        )

        ratio = (torch.cat(padded_logprobs(models[step - 1], as_trees(lines), 1.0)).detach() - sampled).exp()
        advantage = torch.tensor([line["advantage"] for line in lines for _ in line["logprobs"]])
        loss = -torch.minimum(ratio * advantage, ratio.clamp(0.95, 1.05) * advantage).mean()
        assert metrics["loss"] == pytest.approx(float(loss), abs=1e-4)
        assert (metrics["clip_ratio/region_mean"] > 0) == (step > 1 and bool(advantage.any()))


def test_the_times_of_a_step_add_up(project):
    for line in tandem.train(project).metrics:
        assert line["time/generate"] + line["time/reward"] <= line["time/trainer_idle"]
        assert line["time/trainer_idle"] + line["time/update"] + line["time/publish"] <= line["step_time"]
        assert line["time/update"] <= line["time/generator_idle"] <= line["step_time"] - line["time/generate"]


def test_weights_do_not_depend_on_the_cache_and_its_preemptions_are_logged(project):
    settings = {"rollout__max_new_tokens": 100, "run__steps": 2}
    roomy, tight = train(project, **settings), train(project, "tight", generator__cache_gb=2**-14 * 1.1, **settings)
    assert weights(tight) == weights(roomy)
    for line, squeezed in zip(steps(roomy), steps(tight), strict=True):
        assert 0 < line["engine/passes"] <= line["completions/max_length"] and line["engine/preemptions"] == 0
        assert squeezed["engine/passes"] > line["engine/passes"]
    assert sum(line["engine/preemptions"] for line in steps(tight)) > 0
