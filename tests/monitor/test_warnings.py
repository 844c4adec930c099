import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.schema import Config
from tandem.monitor.warnings import Warnings
from tandem.types import Prompt, TrainerState
from tests.monitor.folders import step_line
from tests.support import answers

GROUPS = [answers(Prompt([1], ""), ["a"], rewards={"correct": 1.0, "brief": 0.0})]
GAP = "logprob_gap/max"


@pytest.fixture
def warnings_of(caplog):
    """What is said in a run whose steps differ from healthy ones by `changes`."""

    def warnings_of(changes, exact=False, dtype="float32", resumed_at=0):
        caplog.clear()
        lines = [step_line(step, **change) for step, change in enumerate(changes, 1)]
        warnings = Warnings(exact, dtype, lines[:resumed_at])
        for line in lines[resumed_at:]:
            warnings.on_step(TrainerState(step=line["step"], total_steps=len(lines)), line, GROUPS)
        return caplog.messages

    return warnings_of


def test_equal_rewards_are_no_trouble_while_tokens_have_advantages_from_elsewhere(warnings_of, monkeypatch):
    monkeypatch.setattr(GROUPS[0].samples[0].rows[0], "advantages", [0.3])
    assert not warnings_of([{"frac_reward_zero_std": 1.0}] * 4)


TROUBLES = {
    "no group has differing rewards": ({"frac_reward_zero_std": 1.0}, 23, "rollout.group_size"),
    "'brief' has been 0.5": ({"rewards/brief/mean": 0.5, "rewards/brief/std": 0.0}, 30, "`function`"),
    "'brief' has been None": ({"rewards/brief/mean": None, "rewards/brief/std": None}, 30, "`function`"),
    "most samples are truncated": ({"completions/clipped_ratio": 0.6}, 23, "rollout.max_new_tokens"),
    "entropy has collapsed": ({"entropy": 0.1}, 25, "optimizer.lr"),
    "is growing": ({GAP: 5e-4}, 23, "model.dtype"),
    "timed out": ({"rewards/correct/timeouts": 2}, 21, "`timeout`"),
}


@pytest.mark.parametrize("resumed_at", [0, 20])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_trouble_that_begins_late_is_named_once_with_a_setting(warnings_of, trouble, resumed_at):
    change, step, setting = TROUBLES[trouble]
    (message,) = warnings_of([{GAP: 1e-5}] * 20 + [change] * 20 + [{}] * 20 + [change] * 20, resumed_at=resumed_at)
    assert message.startswith(f"Step {step}: ") and trouble in message and setting in message


def test_the_settings_that_warnings_name_exist(warnings_of):
    text = " ".join(
        warnings_of([{}] * 5 + [change for change, *_ in TROUBLES.values() for _ in range(10)] + [{GAP: 1}])
    )
    keys = re.findall(r"\b(rollout|optimizer|algorithm|model|generator)\.(\w+)", text)
    assert len(set(keys)) >= 10
    for section, key in keys:
        assert key in Config.model_fields[section].annotation.model_fields


def test_one_unlucky_batch_does_not_use_up_a_warning(warnings_of):
    unlucky = {"frac_reward_zero_std": 1.0, "completions/clipped_ratio": 1.0, "entropy": 0.0, GAP: 5e-4}
    assert not warnings_of([unlucky, {}, {}, {}] * 10)


def test_a_reward_that_differs_only_between_steps_is_not_constant(warnings_of):
    assert not warnings_of([{"rewards/brief/std": 0.0}] * 20)


def test_a_short_run_is_judged_whole(warnings_of):
    flat = {"frac_reward_zero_std": 1.0, "rewards/brief/mean": 0.0, "rewards/brief/std": 0.0}
    assert len(warnings_of([flat])) == len(warnings_of([flat] * 2)) == 2


@pytest.mark.parametrize(
    ("gap", "exact", "dtype", "said"),
    [
        (9e-4, False, "float32", None),
        (2e-3, False, "float32", "at most 0.001"),
        (2e-3, True, "float32", "at most 0.001"),
        (0.4, False, "bfloat16", None),
        (0.6, False, "bfloat16", "at most 0.5"),
        (1e-7, True, "float32", "on exact kernels"),
        (None, True, "float32", None),
    ],
)
def test_the_size_of_a_steady_gap(warnings_of, gap, exact, dtype, said):
    messages = warnings_of([{GAP: gap}] * 20, exact, dtype)
    assert [said in message for message in messages] == ([True] if said else [])


def test_under_lag_the_probe_is_watched(warnings_of):
    (message,) = warnings_of([{GAP: None, "logprob_gap/probe": gap} for gap in [1e-5] * 5 + [5e-4] * 5])
    assert "is growing" in message


@given(st.lists(st.tuples(st.none() | st.floats(0.3, 2.5), st.none() | st.floats(0, 1e-4)), min_size=1, max_size=40))
def test_noise_and_values_that_were_not_measured_raise_no_alarm(warnings_of, values):
    assert not warnings_of([{"entropy": entropy, GAP: gap} for entropy, gap in values])
