"""Failure never pays, and an outage teaches nothing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.algorithm.advantages import Advantages, assign_loss_masks
from tandem.config.schema import AlgorithmConfig
from tandem.errors import Skip, TandemError
from tandem.rewards import runners
from tandem.rewards.calls import report
from tandem.rewards.outcome import TIMED_OUT, Outcome
from tandem.rewards.scorer import Reward, Scorer
from tandem.types import TrainerState, samples_of
from tests.support import train, weights

numbers = st.integers(-20, 20).map(lambda quarters: str(quarters / 4))
fates = numbers | st.sampled_from(["hangs", "fails", "outage", "none"])
aggregations = st.sampled_from(["sum_then_normalize", "normalize_then_sum"])


def as_told(completions):
    """Gives each completion the fate that it names. It times out as a built-in does, so that no test has to wait."""
    if "outage" in completions:
        raise Skip("the service is down")
    scores = [TIMED_OUT if text == "hangs" else None if text == "none" else float(text) for text in completions]
    return report("as_told", scores, {})


def scored(groups, *rewards, aggregation="sum_then_normalize", on_failure="worst", has_teacher=False):
    for sample in samples_of(groups):
        sample.failure = "RuntimeError" if sample.text == "fails" else None
    with Scorer(rewards, on_failure=on_failure, has_teacher=has_teacher) as scorer:
        scorer.score(groups, TrainerState())
    config = AlgorithmConfig(multi_objective_aggregation=aggregation)
    Advantages(config, scorer.weights, 0).assign(groups)
    assign_loss_masks(groups, config)
    return samples_of(groups)


def constant(completions):
    return [-3.0] * len(completions)


@settings(max_examples=150)
@given(st.lists(st.lists(fates, min_size=4, max_size=4), min_size=1, max_size=3), numbers, aggregations)
def test_what_the_model_broke_never_ranks_above_what_scored_lowest(make_groups, texts, weight, aggregation):
    groups = make_groups(*texts)
    scored(groups, Reward(as_told, float(weight)), Reward(constant), aggregation=aggregation)
    for group in groups:
        broken = [sample for sample in group.samples if sample.text in ("hangs", "fails")]
        honest = [sample for sample in group.samples if sample.text not in ("hangs", "fails", "outage")]
        for one in broken:
            assert not one.skipped
            assert all(one.reward <= other.reward and one.advantage <= other.advantage + 1e-9 for other in honest)


@settings(max_examples=150)
@given(
    st.lists(fates, min_size=2, max_size=8).filter(lambda texts: len(texts) - texts.count("outage") > 1), aggregations
)
def test_an_outage_is_as_if_its_sample_had_not_been_drawn(make_groups, texts, aggregation):
    rewards = Reward(as_told), Reward(lambda completions: [len(text) for text in completions])
    samples = scored(make_groups(texts), *rewards, aggregation=aggregation)
    without = scored(make_groups([text for text in texts if text != "outage"]), *rewards, aggregation=aggregation)
    others = [sample for sample in samples if sample.text != "outage"]
    assert [sample.advantage for sample in others] == pytest.approx([sample.advantage for sample in without])
    for sample in set(samples) - set(others):
        assert "the service is down" in sample.skipped
        assert (sample.reward, set(sample.rewards.values()), sample.advantage) == (None, {None}, 0)
        assert not any(sample.rows[0].loss_mask)


@pytest.mark.parametrize(
    ("choice", "timed_out", "failed"),
    [("worst", [0, -4], [0, -4]), (-7, [-14, -14], [-7, -7]), ("skip", [None] * 2, [None] * 2)],
)
def test_each_choice(make_groups, choice, timed_out, failed):
    groups = make_groups(["hangs", "fails", "1", "2"], ["hangs", "fails", "-2", "1"])
    samples = scored(groups, Reward(as_told, 2, on_timeout=choice), on_failure=choice)
    assert [sample.reward for sample in samples[0::4]] == timed_out
    assert [sample.reward for sample in samples[1::4]] == failed


@pytest.mark.parametrize("fate", ["hangs", "fails"])
def test_a_group_that_is_all_broken_does_not_escape_a_cost(make_groups, fate):
    samples = scored(make_groups([fate, fate], ["-1", "-2"]), Reward(as_told))
    assert [(sample.reward, sample.rewards["as_told"]) for sample in samples[:2]] == [(-2, -2)] * 2


def test_a_failed_episode_loses_what_it_had_earned(make_groups):
    groups = make_groups(["fails", "1"])
    for sample in groups[0].samples:
        sample.rewards = {"game": 5.0, "as_told": -1.0}
    failed, passed = scored(groups, Reward(as_told))
    assert (passed.reward, passed.rewards) == (5, {"as_told": 1, "game": 5, "as_told_episode": -1})
    assert (failed.reward, failed.rewards) == (0, {"as_told": 0, "game": 0, "as_told_episode": -1})


def test_a_service_that_is_down_is_not_asked_about_every_completion_and_stops_the_run(make_groups, open_scorer):
    calls = []

    async def down():
        calls.append(1)
        raise Skip("no route")

    scorer = open_scorer(Reward(down))
    for _ in range(2):
        assert scorer.score(make_groups(["a"] * 50), TrainerState()).counts["rewards/down/skipped"] == 50
    assert len(calls) == 2 * (1 + runners.TRIAL_COMPLETIONS)
    with pytest.raises(TandemError, match=r"no score for 3 batch.*no route"):
        scorer.score(make_groups(["a"]), TrainerState())


def test_a_reward_that_hangs_on_every_small_batch_stops_the_run(make_groups, open_scorer, monkeypatch):
    programs, hanging = open_scorer(Reward(as_told)), open_scorer(Reward(constant))
    for _ in range(4):  # a built-in that reports time-outs is working
        programs.score(make_groups(["hangs"] * 2), TrainerState())
    monkeypatch.setattr(runners, "call_function", lambda *_: Outcome(missing=TIMED_OUT))
    for _ in range(2):
        hanging.score(groups := make_groups(["a", "b"]), TrainerState())
        assert [sample.reward for sample in samples_of(groups)] == [0, 0]
    with pytest.raises(TandemError, match=r"no score for 3 batch.*timed out for every completion"):
        hanging.score(make_groups(["a", "b"]), TrainerState())


def test_a_run_with_only_a_teacher_invents_no_reward_for_a_failed_episode(make_groups):
    samples = scored(make_groups(["fails", "1"], ["fails", "fails"]), has_teacher=True)
    assert [(sample.reward, sample.advantage) for sample in samples] == [(None, 0)] * 4


def test_a_batch_without_its_scores_moves_no_weight(project):
    def varied(completion_ids):
        return [sum(ids) % 7 for ids in completion_ids]

    def flaky(completions, trainer_state):
        if trainer_state.step == 1:
            raise Skip("down")
        return [0] * len(completions)

    python = {"rewards": [varied, flaky]}
    one, two, three = (weights(train(project, f"run-{steps}", python=python, run__steps=steps)) for steps in (1, 2, 3))
    assert one == two != three
