"""Advantages for each token, from a teacher and from each turn, against plain calculations on `transformers`."""

import json
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import tandem
from tandem.algorithm.advantages import Advantages
from tandem.algorithm.updates import updates_of
from tandem.cli import main
from tandem.config.schema import AlgorithmConfig
from tandem.trainer.learner import Learner
from tandem.turns import rows_of
from tandem.types import Episode, Group, Prompt, Tokens, TrainRow, Turn
from tests.support import (
    as_trees,
    gradient_of,
    padded_logprobs,
    relative_error,
    rollouts,
    save_tiny_model,
    slow,
    steps,
    train,
    weights,
)

PROMPT = Prompt([1], "")
STEPWISE = """
class Guess:
    def reset(self, **_):
        self.left = 3
        return "go"

    def step(self, action):
        self.left -= 1
        return "more", float(sum(map(ord, action)) % 3), not self.left, False, {}
"""


@pytest.fixture
def gradients(monkeypatch):
    found, step = [], Learner.optimizer_step
    monkeypatch.setattr(
        Learner, "optimizer_step", lambda self: found.append(gradient_of(self.policy.model)) or step(self)
    )
    return found


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).double()


def plain_gradient(folder, lines, advantages, temperature=1.0):
    """Of DAPO's loss at a ratio of 1. `advantages` has a tensor for each line, with 0 where nothing was sampled."""
    model = load(folder)
    logprobs = padded_logprobs(model, as_trees(lines), temperature)
    tokens = sum(value is not None for line in lines for value in line["logprobs"])
    (-sum((own * values).sum() for own, values in zip(advantages, logprobs, strict=True)) / tokens).backward()
    return gradient_of(model)


@pytest.mark.parametrize("with_rewards", [True, False])
def test_the_gradient_with_a_teacher_of_another_architecture_is_the_plain_one(project, gradients, with_rewards):
    teacher = save_tiny_model(project.with_name("teacher"), "qwen3", seed=1, head_dim=16)
    alone = {} if with_rewards else {"rewards": [], "rollout__group_size": 1}
    settings = {"teacher__name": teacher, "teacher__weight": 0.5, "rollout__temperature": 0.7, "run__steps": 1}
    result = train(project, data__eval=project.with_name("rows.jsonl"), **settings, **alone)

    lines = rollouts(result, 1)
    with torch.no_grad():
        theirs = padded_logprobs(load(teacher), as_trees(lines), 0.7)
        ours = padded_logprobs(load(project.with_name("tiny")), as_trees(lines), 0.7)
    advantages = [line["advantage"] + 0.5 * (t - s) for line, t, s in zip(lines, theirs, ours, strict=True)]
    assert any(line["advantage"] for line in lines) == with_rewards
    assert relative_error(gradients[0], plain_gradient(project.with_name("tiny"), lines, advantages, 0.7)) < 1e-5
    assert [value for line in lines for value in line["teacher_logprobs"]] == pytest.approx(torch.cat(theirs), abs=1e-4)
    assert steps(result)[0]["teacher/kl"] == pytest.approx(
        float((torch.cat(ours) - torch.cat(theirs)).mean()), abs=1e-4
    )
    assert result.metrics[0]["eval/teacher/kl"] > 0


@pytest.mark.parametrize("settings", [{}, {"lora__rank": 2, "algorithm__beta": 0.1}], ids=["full", "lora and kl"])
def test_a_model_learns_nothing_from_itself(project, gradients, settings):
    (line,) = steps(train(project, teacher={}, rewards=[], run__steps=1, **settings))
    assert line["teacher/kl"] == line["grad_norm"] == 0 and not gradients[0].any()


def test_only_the_teacher_reads_the_hint(project):
    lines = rollouts(train(project, teacher__hint_column="answer", rewards=[], run__steps=1), 1)
    tokenizer = AutoTokenizer.from_pretrained(project.with_name("tiny"))
    rows = {row["prompt"]: row for row in map(json.loads, project.with_name("rows.jsonl").read_text().splitlines())}
    for line in lines[::4]:
        text = f"<s>user:{line['prompt']}</s><s>assistant:"
        assert line["prompt_ids"] == tokenizer.encode(text)
        hinted = tokenizer.encode(text.replace("</s>", f"\n\n{rows[line['prompt']]['answer']}</s>"))
        row = TrainRow(Tokens(hinted), line["completion_ids"])
        (expected,) = padded_logprobs(load(project.with_name("tiny")), [[row]], 1.0)
        assert line["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("settings", [{"rollout__max_lag": 1}, slow({"trainer__parallel__shard": 2})])
def test_a_run_with_a_teacher_resumes_with_the_same_bytes(project, settings):
    teacher = save_tiny_model(project.with_name("teacher"), seed=1)
    settings |= {"teacher__name": teacher, "generator__placement": "shared"}

    class Interrupt(tandem.Callback):
        def on_step(self, state, metrics, groups):
            if state.step == 2:
                raise tandem.TandemError("stopped")

    with pytest.raises(tandem.TandemError, match="stopped"):
        train(project, python={"callbacks": [Interrupt()]}, **settings)
    assert weights(train(project, **settings)) == weights(train(project, "whole", **settings))


@pytest.mark.slow
def test_a_teacher_and_groups_of_one_work_with_a_server_and_can_be_replayed(project):
    teacher = save_tiny_model(project.with_name("teacher"), seed=1)
    result = train(project, teacher__name=teacher, rewards=[], rollout__group_size=1, generator__placement="separate")
    assert main(["replay", str(result.run_dir), "--step", "2"]) == 0


def test_a_teacher_with_other_tokens_is_refused_before_any_weights_load(project):
    teacher = save_tiny_model(project.with_name("teacher"))
    file = teacher / "tokenizer.json"
    file.write_text(file.read_text().replace('"a":', '"A":'))
    for folder in (teacher, project.with_name("tiny")):
        (folder / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(tandem.InputError, match=r"teacher\.name: the token 'a' has no id"):
        train(project, teacher__name=teacher)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"algorithm.advantage": "turn", "algorithm.loss": "vespo"}, "algorithm.loss"),
        ({"teacher.weight": 1, "algorithm.importance_sampling_level": "sequence"}, "importance_sampling_level"),
        ({"rollout.group_size": 1}, "rollout.group_size"),
        ({"algorithm.advantage": "turns"}, "algorithm.advantage"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, key):
    with pytest.raises(tandem.InputError, match=key):
        tandem.load_config({"model": {"name": "tiny"}}, settings)


def episode(rewards, /, **fields):
    """With two sampled tokens in each turn, and one that was not sampled after it."""
    turns = []
    for reward in rewards:
        parent = turns[-1] if turns else None
        context = parent.whole.followed_by([9]) if parent else PROMPT.tokens
        turns.append(Turn(context, [5, 6], [-1.0, -1.0], "stop", parent=parent, reward=reward))
    return Episode(PROMPT, turns, rows=rows_of(PROMPT.tokens, turns), **{"reward": sum(rewards)} | fields)


def by_turn(samples, **settings):
    Advantages(AlgorithmConfig(**{"advantage": "turn"} | settings), {}, 0.0).assign([Group(PROMPT, samples)])
    return [sample.rows[0].advantages[::2] for sample in samples]


def plain_turn_advantages(rewards, scaled):
    def advantage(own, turn):
        returns = [sum(other[turn:]) for other in rewards if len(other) > turn]
        spread = statistics.stdev(returns) + 1e-4 if scaled and len(returns) > 1 else 1
        return (sum(own[turn:]) - statistics.fmean(returns)) / spread

    return [[advantage(own, turn) for turn in range(len(own))] for own in rewards]


REWARDS = st.lists(st.lists(st.integers(-3, 3).map(float), min_size=1, max_size=4), min_size=2, max_size=5)


@given(REWARDS, st.booleans())
def test_a_turn_gets_the_rewards_from_there_on_against_those_of_the_episodes_that_got_as_far(rewards, scaled):
    found = by_turn(list(map(episode, rewards)), scale_rewards="group" if scaled else "none")
    assert found == [pytest.approx(values) for values in plain_turn_advantages(rewards, scaled)]


@given(REWARDS)
def test_a_failed_episode_has_no_turn_that_ranks_above_another_episodes(rewards):
    others = list(map(episode, rewards[1:]))
    failed = episode(rewards[0], reward=min(0, *(other.reward for other in others)), failure="ValueError")
    own, *rest = by_turn([failed, *others])
    assert all(ours <= theirs for other in rest for ours, theirs in zip(own, other, strict=False))


def test_an_outage_moves_no_weight_although_another_episode_has_failed():
    def is_skipped(*samples):
        by_turn(list(samples), advantage="episode")
        return updates_of([Group(PROMPT, list(samples))], AlgorithmConfig(), 8, version=0)[0].is_skipped

    down = {"reward": None, "skipped": "the judge is down"}
    assert is_skipped(episode([0.0], **down), episode([0.0], failure="ValueError"))
    assert not is_skipped(episode([0.0], **down), episode([1.0]), episode([0.0], failure="ValueError"))


def test_the_total_decides_about_resampling_where_the_named_reward_does_not_apply():
    def group(*scores):
        return Group(PROMPT, [episode([float(total)], rewards={"right": each}) for total, each in enumerate(scores)])

    assert group(None, None).rewards_differ("right") and group(0.0, 1.0).rewards_differ("right")
    assert not group(1.0, 1.0).rewards_differ("right")


def test_a_researchers_function_gives_the_advantages(tmp_path):
    file = tmp_path / "credit.py"
    file.write_text(
        "def own(samples):\n    return [[turn.reward for turn in samples[0].turns], samples[1].reward]\n"
        "def short(samples):\n    return [[1.0]] * len(samples)\n"
    )
    samples = [episode([1.0, 2.0]), episode([5.0], skipped="down"), episode([3.0, 4.0])]
    assert by_turn(samples, advantage=f"{file}:own") == [[1, 2], [0], [7, 7]]
    with pytest.raises(tandem.InputError, match="a sample of 2 turns"):
        by_turn(samples, advantage=f"{file}:short")


def test_the_gradient_with_turn_advantages_is_the_plain_one(project, gradients):
    project.with_name("game.py").write_text(STEPWISE)
    rewards = []

    class Watch(tandem.Callback):
        def on_step(self, state, metrics, groups):
            rewards.extend([turn.reward for turn in sample.turns] for sample in groups[0].samples)

    settings = {"rollout__environment": f"{project.parent}/game.py:Guess", "rollout__max_new_tokens": 400}
    settings |= {"algorithm__advantage": "turn", "rollout__prompts_per_step": 1, "rollout__stop": list("abcdef")}
    lines = rollouts(train(project, rewards=[], run__steps=1, python={"callbacks": [Watch()]}, **settings), 1)

    expected = plain_turn_advantages(rewards, scaled=True)
    assert any(len(set(values)) > 1 for values in expected)
    advantages = []
    for line, values in zip(lines, expected, strict=True):
        sampled = torch.tensor([value is not None for value in line["logprobs"]])
        turn = (sampled.int().diff(prepend=torch.zeros(1)) == 1).cumsum(0) - 1
        advantages.append(torch.tensor(values, dtype=torch.float64)[turn] * sampled)
    assert relative_error(gradients[0], plain_gradient(project.with_name("tiny"), lines, advantages)) < 1e-5
