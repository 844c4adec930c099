import unicodedata
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tandem
from tandem.monitor import progress
from tandem.system.terminal import excerpt, printable
from tandem.types import Group, Prompt, Sample, TrainerState
from tests.monitor.folders import eval_line, step_line, write_lines


@pytest.fixture
def display(monkeypatch, capsys):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return lambda: progress.Progress(tandem.load_config({"model": {"name": "tiny"}}))


def answer(text):
    return [Group(Prompt([1], text), [Sample([1], [0.0], "stop", text=text, reward=1.0)])]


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


@pytest.mark.parametrize("first_step", [0, 10])
def test_only_an_untrained_answer_is_called_before(display, tmp_path, capsys, first_step):
    write_lines(tmp_path / "metrics.jsonl", map(eval_line, (0, 10, 20)))
    with display() as shown:
        shown.on_start(TrainerState(first_step, 20))
        for step in range(first_step, 21, 10):
            shown.on_eval(TrainerState(step, 20), eval_line(step), answer(f"[red]{step}[/] :smile:\x1b[2J\u202e"))
    shown.show_outcome(tmp_path / "model")
    out = capsys.readouterr().out
    assert ("  before [1.00] [red]0[/]" in out) == ("before" in out) == (first_step == 0)
    assert "  after  [1.00] [red]20[/] :smile:\\x1b[2J\\u202e\n" in out
    assert "Held-out reward: 0.250 -> 0.450" in out


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(categories=["Cs", "Zl", "Zp", "Lo"])))
def test_no_text_can_steer_the_terminal(text):
    assert {character for character in printable(text) if unicodedata.category(character) in ("Cc", "Cs")} <= set(
        "\n\t"
    )
    assert len(excerpt(text).splitlines()) <= 1
