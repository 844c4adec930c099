import subprocess
import sys
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.rewards import RewardConfig
from tandem.rewards import exact_match, length_penalty, math_answer, think_answer_format
from tandem.rewards.scorer import Reward


def test_building_a_scorer_loads_no_heavy_library(tmp_path):
    (tmp_path / "config.json").touch()
    script = """
import sys
from tandem.config.rewards import RewardConfig
from tandem.rewards.scorer import Scorer
Scorer([RewardConfig(function="math_answer"), RewardConfig(model=sys.argv[1])]).close()
assert not {"torch", "transformers", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True)


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (" Paris\n", "Paris", 1.0),
        ("paris", "Paris", 0.0),
        ("It is Paris", "Paris", 0.0),
        ("<think>Rome?</think> Paris", "Paris", 1.0),
        ("I say <answer> Paris </answer>", "Paris", 1.0),
        ([{"role": "assistant", "content": [{"type": "text", "text": "Paris"}]}], "Paris", 1.0),
        ("NYC", ["New York", "NYC"], 1.0),
        ("100", 100.0, 1.0),
        ("7.50", 7.5, 1.0),
        ("7.0", 7.0, 1.0),
        ("7.0", "7", 0.0),
        ("true", True, 1.0),
        ("True", True, 1.0),
        ("1", True, 0.0),
        ("true", 1.0, 0.0),
        ("Paris", {"ground_truth": ["Paris"]}, 1.0),
        ("<think>Maybe <answer>Paris</answer>", "Paris", 0.0),
        ("", None, None),
    ],
)
def test_exact_match(completion, gold, expected):
    assert exact_match([completion], answer=[gold]) == [expected]


def test_exact_match_options():
    assert exact_match(["STRASSE"], city=["Straße"], column="city", ignore_case=True) == [1.0]


def test_regex_searches_and_survives_backtracking(make_groups, score):
    groups = make_groups(["b aa", "b", "a" * 60 + "!"], chat=True)
    rewards, metrics = score(groups, RewardConfig(function="regex", args={"pattern": "(a+)+$"}, timeout=1, name="a"))
    assert rewards == [1.0, 0.0, 0.0]
    assert metrics == {"rewards/a/timeouts": 1}


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>a\nb</think>\n<answer>1</answer>\n", 1.0),
        ("the template opened the tag</think><answer>1</answer>", 1.0),
        ([{"role": "assistant", "reasoning_content": "a", "content": "<answer>1</answer>"}], 1.0),
        ("<answer>1</answer>", 0.0),
        ("<think>a</think><answer> </answer>", 0.0),
        ("<think>a</think>so<answer>1</answer>", 0.0),
        ("well <think>a</think><answer>1</answer>", 0.0),
        ("<think>a</think><answer>1</answer> bye", 0.0),
        ("<think>a</think><answer>1</answer><answer>2</answer>", 0.0),
        ("<think>a</think><answer>1", 0.0),
    ],
)
def test_think_answer_format(completion, expected):
    assert think_answer_format([completion]) == [expected]


@given(length=st.integers(0, 120), free=st.integers(0, 50), ramp=st.integers(1, 50))
def test_length_penalty_is_the_soft_overlong_punishment_of_trl(length, free, ramp):
    from trl.rewards import get_soft_overlong_punishment

    ids = [[0] * length]
    expected = get_soft_overlong_punishment(free + ramp, ramp)(ids)
    assert length_penalty(ids, max_tokens=free + ramp, free_tokens=free) == expected


def test_a_column_is_not_taken_for_an_option(make_groups, score):
    groups = make_groups(["ab", "abcd"], max_tokens=[1], column=["x"], answer=["ab"])
    rewards, _ = score(groups, RewardConfig(function="length_penalty", args={"max_tokens": 4}), exact_match)
    assert rewards == [0.5, -1.0]


def test_math_counts_are_reported_under_the_name_in_the_run(make_groups, score):
    groups = make_groups([r"\boxed{9^{9^{9^{9}}}}", "2"], ["2"], gold=["2", "no idea"])
    rewards, metrics = score(groups, Reward(partial(math_answer, column="gold", timeout=1), name="right"))
    assert rewards == [0.0, 1.0, None]
    assert metrics == {"rewards/right/timeouts": 1, "rewards/right/unreadable_gold": 1}


def test_a_built_in_reports_through_the_function_that_calls_it(make_groups, score):
    def halved(completions, answer):
        return [one and one / 2 for one in math_answer(completions, answer=answer, timeout=1)]

    groups = make_groups([r"\boxed{9^{9^{9^{9}}}}", "2"], ["2"], answer=["2", "no idea"])
    rewards, metrics = score(groups, Reward(halved, on_timeout=-1))
    assert rewards == [-1, 0.5, None]
    assert metrics == {"rewards/halved/timeouts": 1, "rewards/halved/unreadable_gold": 1}


@pytest.mark.parametrize("chat", [False, True])
def test_thinking_that_the_prompt_opened_must_be_closed(make_groups, score, chat):
    groups = make_groups(["Paris", "Rome?</think>Paris"], chat=chat, answer=["Paris"])
    for sample in groups[0].samples:
        sample.starts_in_thinking = True
    assert score(groups, exact_match)[0] == [0.0, 1.0]
