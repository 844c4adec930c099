import itertools
import json
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tandem
from tandem.rollout.metrics import pass_at_k
from tandem.types import Episode, Group, Prompt
from tests.support import count_of_a, train


@given(st.lists(st.sampled_from([None, 0.0, 0.5, 1.0, 2.0]), min_size=1, max_size=9))
def test_pass_at_k_is_the_share_of_all_choices_of_k_samples_that_hold_a_pass(rewards):
    group = Group(Prompt([0], ""), [Episode(Prompt([0], ""), [], reward=reward) for reward in rewards])
    metrics = pass_at_k([group], pass_reward=1.0)
    assert {"pass@1", f"pass@{len(rewards)}"} <= set(metrics)
    for name, value in metrics.items():
        choices = itertools.combinations(rewards, int(name.removeprefix("pass@")))
        assert value == pytest.approx(fmean(any(reward in (1.0, 2.0) for reward in choice) for choice in choices))


def test_evaluation_has_its_own_sampling_settings(project):
    seen = []

    class Watch(tandem.Callback):
        def on_eval(self, state, metrics, groups):
            seen.extend([tuple(sample.ids) for sample in group.samples] for group in groups)

    settings = {"eval__temperature": 2.0, "eval__top_k": 1, "eval__samples": 3, "eval__max_new_tokens": 5}
    result = train(project, python={"callbacks": [Watch()], "eval_dataset": ["a", "b"]}, **settings)
    assert {(len(samples), len(set(samples))) for samples in seen} == {(3, 1)}
    assert max(len(samples[0]) for samples in seen) == 5
    assert {"eval/pass@1", "eval/pass@2", "eval/pass@3"} < set(result.metrics[0])


def test_the_best_model_is_kept(project):
    def reward(completions, held_out, trainer_state, **kwargs):
        return [-abs(trainer_state.step - 2.0)] * len(completions) if held_out[0] else count_of_a(completions)

    data = {name: [{"prompt": "a", "held_out": name != "dataset"}] for name in ("dataset", "eval_dataset")}
    result = train(project, python={"rewards": reward, **data}, run__steps=4, run__eval_every=1)
    second = train(project, "two", python={"rewards": reward, **data}, run__steps=2, eval__keep_best=False)
    best = result.run_dir / "best"
    assert json.loads((best / "eval.json").read_text())["step"] == 2
    assert (best / "model.safetensors").read_bytes() == (second.model_dir / "model.safetensors").read_bytes()
    assert not (second.run_dir / "best").exists()

    harder = {"eval_dataset": [{"prompt": "b", "held_out": True}]}
    train(project, python={"rewards": reward, **data, **harder}, run__steps=5)
    assert json.loads((best / "eval.json").read_text())["step"] == 5
    assert json.loads((result.run_dir / "previous/1/best/eval.json").read_text())["step"] == 2


def test_the_few_samples_that_an_outage_leaves_never_choose_the_best_model(project):
    def flaky(completions, answer, trainer_state, **_):
        is_down = trainer_state.step == 1
        if is_down and any(answer):
            raise tandem.Skip("down")
        return [1.0 if is_down else 0.5] * len(completions)

    settings = {"data__eval": project.with_name("rows.jsonl"), "run__steps": 1}
    result = train(project, python={"rewards": [flaky]}, **settings)
    assert [line["eval/reward"] for line in result.metrics if line["kind"] == "eval"] == [0.5, 1.0]
    assert json.loads((result.run_dir / "best/eval.json").read_text())["step"] == 0
