import asyncio
import functools
import json
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.errors import InputError
from tandem.rewards.scorer import Reward
from tandem.system.seeding import seeded
from tandem.types import TrainerState, samples_of

numbers = st.floats(-100, 100)


@given(st.lists(st.tuples(numbers, st.tuples(*[st.none() | numbers] * 3)), min_size=1, max_size=4))
def test_the_reward_is_the_weighted_sum_of_what_applies(make_groups, score, table):
    groups = make_groups(["a", "b"], ["c"])
    totals, _ = score(groups, *(Reward(lambda scores=scores: scores, weight) for weight, scores in table))
    for index, sample in enumerate(samples_of(groups)):
        terms = [weight * scores[index] for weight, scores in table if scores[index] is not None]
        assert totals[index] == (pytest.approx(sum(terms), abs=1e-9) if terms else None)
        assert list(sample.rewards.values()) == [scores[index] for _, scores in table]


@pytest.mark.parametrize("chat", [False, True])
def test_keywords_follow_trl(make_groups, score, chat):
    seen = {}
    groups = make_groups(["a", "b"], ["c"], chat=chat, level=[1, 2], completions=["shadowed"] * 2)
    score(groups, lambda **keywords: seen.update(keywords) or [0, 0, 0])
    assert seen.pop("prompts") == [groups[0].prompt.content] * 2 + [groups[1].prompt.content]
    assert seen.pop("completions") == [[{"role": "assistant", "content": text}] if chat else text for text in "abc"]
    assert seen.pop("completion_ids") == [[97], [98], [99]]
    assert seen.pop("level") == [1, 1, 2]
    assert seen.pop("trainer_state").global_step == 7
    assert set(seen) == {"log_metric", "log_extra"}


def scaled(completions, level=1):
    return [level * len(text) for text in completions]


async def later(completions):
    await asyncio.sleep(0)
    return scaled(completions)


class Judge:
    async def __call__(self, *, completions):
        return scaled(completions)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (functools.partial(scaled, level=1), "scaled"),
        (later, "later"),
        (Judge(), "Judge"),
        (lambda completions: later(completions), "<lambda>"),
        (functools.wraps(later)(lambda *args, **kwargs: later(*args, **kwargs)), "later"),
        (functools.wraps(len)(lambda completions: map(len, completions)), "len"),
    ],
)
def test_any_callable_works_inside_a_running_event_loop(make_groups, score, function, name):
    async def notebook_cell():
        return score(make_groups(["a", "bb"], level=[5]), function)

    assert asyncio.run(notebook_cell()) == ([1, 2], {f"rewards/{name}/timeouts": 0})


def test_async_rewards_overlap_and_keep_their_loop(make_groups, open_scorer):
    loops, arrived = set(), []

    async def first():
        loops.add(asyncio.get_running_loop())
        async with asyncio.timeout(20):
            while not arrived:
                await asyncio.sleep(0.01)
        return [1]

    async def second():
        arrived.append(True)
        return [1]

    scorer = open_scorer(Reward(first), Reward(second))
    for _ in range(2):
        scorer.score(make_groups(["a"]), TrainerState())
    assert len(loops) == 1


def test_equal_names_are_told_apart(open_scorer):
    scorer = open_scorer(Reward(scaled), Reward(later, name="scaled_2"), Reward(scaled))
    assert scorer.names == ["scaled", "scaled_2", "scaled_3"]


def test_a_reward_may_change_its_arguments(make_groups, open_scorer):
    def vandal(prompts, completions, completion_ids, tests, trainer_state):
        for prompt, ids, cases in zip(prompts, completion_ids, tests, strict=True):
            prompt[0]["content"] += "!"
            ids.clear()
            cases["inputs"].pop()
        completions.clear()
        trainer_state.step = 99
        return [len(prompt[0]["content"]) for prompt in prompts]

    groups, state = make_groups(["a", "b"], chat=True, tests=[{"inputs": [1]}]), TrainerState()
    open_scorer(Reward(vandal), Reward(vandal)).score(groups, state)
    assert [(sample.ids, sample.reward) for sample in groups[0].samples] == [([97], 6), ([98], 6)]
    assert groups[0].prompt == make_groups([], chat=True, tests=[{"inputs": [1]}])[0].prompt
    assert state == TrainerState()


@pytest.mark.parametrize(
    "result",
    [
        [True, False],
        (np.float32(1), np.bool_(False)),
        np.array([1, 0]),
        torch.tensor([1.0, 0.0], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1.0), torch.tensor([0])],
        torch.tensor([[1.0], [0.0]], requires_grad=True),
        np.array([[1], [0]]),
    ],
)
def test_array_values_and_bools_become_floats(make_groups, score, result):
    groups = make_groups(["a", "b"])
    score(groups, Reward(lambda: result, name="r"))
    assert json.dumps([sample.rewards["r"] for sample in groups[0].samples]) == "[1.0, 0.0]"


@pytest.mark.parametrize(
    "result", [[1], [1] * 2, [1] * 4, 1.0, None, "101", b"101", {0: 1, 1: 1, 2: 1}, {1, 2, 3}, np.float64(1)]
)
def test_a_result_of_the_wrong_shape_names_the_function_and_the_count(make_groups, score, result):
    with pytest.raises(InputError, match=r"(?s)'mine' returned .*line 1.*a list of 3"):
        score(make_groups(["a", "b"], ["c"]), Reward(lambda: result, name="mine"))


def test_nan_means_that_the_reward_does_not_apply(make_groups, score):
    assert score(make_groups(["a", "b"]), lambda: np.array([1, np.nan]), lambda: [2, 2])[0] == [3, 2]


@pytest.mark.parametrize("bad", [-math.inf, "1", np.str_("1"), [1, 2], 1j, 10**400, torch.ones(2)])
def test_a_bad_value_names_the_function_and_the_row(make_groups, score, bad):
    with pytest.raises(InputError, match=r"'mine' returned .* on data.jsonl, line 2, for the completion 'c'"):
        score(make_groups(["a", "b"], ["c"]), Reward(lambda: [1, None, bad], name="mine"))


@given(before=st.integers(0, 9), after=st.integers(0, 9))
def test_an_exception_names_the_row_and_the_users_line(make_groups, score, before, after):
    def parse(completions):
        return [json.loads(text) for text in completions]

    with pytest.raises(InputError) as caught:
        score(make_groups(*[["1", "2"]] * before, ["3", "oops"], *[["4"]] * after), parse)
    message = str(caught.value)
    assert f"'parse' raised JSONDecodeError on data.jsonl, line {before + 1}, for the completion 'oops'" in message
    assert "return [json.loads(text)" in message
    assert "decoder.py" not in message and "calls.py" not in message


def test_no_row_is_blamed_for_a_fault_of_the_whole_batch(make_groups, score):
    async def whole(completions):
        assert len(completions) == 2
        raise KeyError("quota")

    with pytest.raises(InputError, match="raised KeyError on the batch that starts with"):
        score(make_groups(["a"], ["b"]), whole)


def test_logged_metrics_are_averaged_and_extras_reach_the_samples(make_groups, score):
    def chatty(log_metric, log_extra):
        for value in (1, np.float32(2), math.nan):
            log_metric("parsed", value)
        log_extra("guess", np.array([5]))
        log_extra("guess", [{"set": {6}}])
        return [0, 0]

    groups = make_groups(["a", "b"])
    assert score(groups, chatty)[1] == {"parsed": 1.5, "rewards/chatty/timeouts": 0}
    assert json.dumps([sample.extras for sample in groups[0].samples]) == '[{"guess": 5}, {"guess": {"set": "{6}"}}]'


def test_extras_of_the_wrong_length_are_refused(make_groups, score):
    with pytest.raises(InputError, match=r"a list of 1 to log_extra\('guess'\)"):
        score(make_groups(["a", "b"]), lambda log_extra: log_extra("guess", [1]) or [0, 0])


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


async def draws_later():
    return draws()


@pytest.mark.parametrize("function", [draws, draws_later])
def test_the_seed_decides_what_a_reward_draws_and_the_callers_draws_go_on(make_groups, open_scorer, function):
    scorer = open_scorer(Reward(function), Reward(function))

    def drawn(seed):
        groups = make_groups(["a", "b", "c"])
        scorer.score(groups, TrainerState(), seed)
        return [score for sample in groups[0].samples for score in sample.rewards.values()]

    first = drawn(1)
    draws()
    with seeded(5):
        expected = draws()
    with seeded(5):
        assert drawn(1) == first
        assert draws() == expected
    assert len({*first, *drawn(2)}) == 12


def test_rewards_get_the_messages_of_a_sample_that_has_them(make_groups, score):
    groups = make_groups(["raw"], chat=True)
    groups[0].samples[0].messages = messages = [{"role": "assistant", "thinking": "hm", "content": "parsed"}]
    assert score(groups, lambda completions: [completions == [messages]])[0] == [1]
