import re
import unicodedata
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tandem
from tandem.monitor import progress
from tandem.system.terminal import excerpt, printable
from tandem.types import Prompt, TrainerState
from tests.monitor.folders import eval_line, step_line, write_lines
from tests.support import answers, read_lines


@pytest.fixture
def display(monkeypatch, capsys):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return lambda: progress.Progress(tandem.load_config({"model": {"name": "tiny"}}))


def answer(text):
    return [answers(Prompt([1], text), [text], reward=1.0)]


def test_after_a_resume_the_time_left_comes_from_the_new_steps_alone(display, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    with display() as shown:
        shown.on_start(TrainerState(step=90, total_steps=100))
        clock[0] += 500
        shown.on_eval(TrainerState(step=90, total_steps=100), eval_line(90), answer("x"))
        for step, gap in ((91, 0.0), (92, None)):
            clock[0] += 10
            shown.on_step(TrainerState(step, 100), step_line(step, reward=None, **{"logprob_gap/max": gap}), [])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "eval at step 90  reward 1.150  pass@4 0.750  length 9.0",
        "step  91/100  reward none  length  20.0  grad   2.00  kl 0.0910  gap 0  10.0 s  0:01:30 left",
        "step  92/100  reward none  length  20.0  grad   2.00  kl 0.0920  10.0 s  0:01:20 left",
    ]


def test_a_teachers_kl_stands_in_for_the_reward_and_failed_samples_are_counted(display, tmp_path, capsys):
    groups = [answers(Prompt([1], "question"), ["a", "b", "c"])]
    groups[0].samples[0].failure = groups[0].samples[1].failure = "KeyError"
    groups[0].samples[2].skipped = "It is down."
    lines = [{"step": step, "eval/reward": None, "eval/teacher/kl": 1 - step / 4} for step in (0, 1)]
    write_lines(tmp_path / "metrics.jsonl", lines)
    with display() as shown:
        shown.on_start(TrainerState(0, 1))
        shown.on_step(TrainerState(1, 1), step_line(1, reward=None, **{"teacher/kl": 0.5}), groups)
    shown.show_outcome(tmp_path / "model")
    out = capsys.readouterr().out
    assert "step 1/1  teacher kl 0.500  failed 2  skipped 1  length" in out
    assert "Held-out KL to the teacher: 1.000 -> 0.750" in out and "none" not in out


def outcome(display, folder, capsys, evaluations, first_step=0):
    """The closing lines of a run whose evaluations, by step, gave these rewards to each prompt's samples."""
    with display() as shown:
        shown.on_start(TrainerState(first_step, 20))
        for step, rewards in evaluations.items():
            text = f"[red]{step}[/] :smile:\x1b[2J\u202e"
            groups = [
                answers(Prompt([1], f"question {index}"), [text], reward=each) for index, each in enumerate(rewards)
            ]
            line = eval_line(step) | {"eval/reward": fmean(each for each in rewards if each is not None)}
            write_lines(folder / "metrics.jsonl", [line], mode="a")
            if step >= first_step:
                shown.on_eval(TrainerState(step, 20), line, groups)
    shown.show_outcome(folder / "model")
    return capsys.readouterr().out


@pytest.mark.parametrize("first_step", [0, 10])
def test_only_an_untrained_answer_is_called_before(display, tmp_path, capsys, first_step):
    out = outcome(display, tmp_path, capsys, {0: [0.25], 10: [0.5], 20: [0.45]}, first_step)
    assert ("  before [0.25] [red]0[/]" in out) == ("before" in out) == (first_step == 0)
    assert "  after  [0.45] [red]20[/] :smile:\\x1b[2J\\u202e\n" in out
    assert "Held-out reward: 0.250 -> 0.450 (the best was 0.500, at step 10)" in out


@pytest.mark.parametrize(
    ("before", "after", "shown", "counts"),
    [
        ([0] * 30, [0] * 10 + [1] * 20, "01 01 00", "20 better, 0 worse, 10 the same"),
        ([0] * 30, [0] * 29 + [1], "01 00 00", "1 better, 0 worse, 29 the same"),
        ([0] * 20 + [1] * 10, [1] * 20 + [0] * 10, "01 01 10", "20 better, 10 worse, 0 the same"),
        ([None, 1], [1, 1], "11", "0 better, 0 worse, 1 the same"),
    ],
)
def test_the_closing_examples_show_what_changed_in_proportion(display, tmp_path, capsys, before, after, shown, counts):
    out = outcome(display, tmp_path, capsys, {0: before, 20: after})
    assert " ".join(map("".join, re.findall(r"before \[(\d).*\n  after  \[(\d)", out))) == shown
    assert f"Held-out prompts: {counts}\n" in out


def test_a_small_change_of_the_reward_is_not_rounded_away(display, tmp_path, capsys):
    assert "reward: 0.9996 -> 0.9998\n" in outcome(display, tmp_path, capsys, {0: [0.9996], 20: [0.9998]})


def test_a_resumed_run_shows_the_answers_from_before_its_first_start(real):
    before, after = (read_lines(real.resumed / f"evals/step-00000{step}.jsonl") for step in (0, 6))
    pairs = list(zip(before, after, strict=True))
    examples = [
        f"\n{old['prompt']}\n  before [{old['reward']:.2f}] {excerpt(old['completion'])}\n"
        f"  after  [{new['reward']:.2f}] {excerpt(new['completion'])}\n"
        for old, new in pairs
    ]
    assert sum(example in real.second_output for example in examples) == 3
    assert f"prompts: {sum(new['reward'] > old['reward'] for old, new in pairs)} better" in real.second_output


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(categories=["Cs", "Zl", "Zp", "Lo"])))
def test_no_text_can_steer_the_terminal(text):
    assert {character for character in printable(text) if unicodedata.category(character) in ("Cc", "Cs")} <= set(
        "\n\t"
    )
    assert len(excerpt(text).splitlines()) <= 1
