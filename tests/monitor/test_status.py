"""Saying what is happening."""

import re
import threading
from types import SimpleNamespace

import pytest
import torch

import tandem
from tandem.config.model import ModelConfig
from tandem.kernels.cpu.launch import Integers, Kernel, Thread
from tandem.model import loading
from tandem.monitor import status_lines
from tandem.monitor.progress import Progress
from tandem.monitor.status_lines import StatusLines
from tandem.system import status
from tandem.types import TrainerState
from tests.support import rollouts, train


def set_to_seven(thread: Thread, out: Integers):
    out[0] = 7


@pytest.fixture
def heard(monkeypatch):
    activities = []
    monkeypatch.setattr(status, "listeners", [activities.append])
    return activities


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(status, "time", clock)
    monkeypatch.setattr(status_lines, "time", clock)
    return clock


def test_a_log_says_what_is_happening_from_its_first_line_and_each_thing_once(real):
    lines = real.first_output.splitlines()
    assert re.fullmatch(r"\[\d+ s\] reading the data", lines[0])
    said = [text for text in re.findall(r"^\[\d+ s\] (.*)", real.first_output, re.M) if not text.startswith("still ")]
    wanted = ["importing", "loading the weights", "checking the model", "evaluating", "generating", "scoring"]
    found = [word for text in said for word in (*wanted, "updating", "saving a checkpoint") if text.startswith(word)]
    assert found == [*wanted, "updating", "saving a checkpoint"]
    assert sum(bool(re.match(r"step \d/6 .* [\d,]+ tokens/s", line)) for line in lines) == 5
    assert "\x1b" not in real.first_output and "\r" not in real.first_output


def test_the_tokens_that_are_counted_are_those_sampled_and_those_trained_on(project, heard):
    samples = rollouts(train(project, run__steps=1, model__kernels="stock"), 1)
    assert {activity.text: activity.tokens for activity in heard if activity.tokens} == {
        "generating": sum(len(sample["completion_ids"]) for sample in samples),
        "updating": sum(len(sample["completion_ids"]) for sample in samples if sample["advantage"]),
    }
    assert not status.activities


def test_something_slow_gets_reminders_with_its_speed_which_do_not_flood_the_log(clock, capsys, monkeypatch):
    monkeypatch.setattr(StatusLines, "_watch", lambda _: None)
    with StatusLines(stderr=False) as lines, status.doing("evaluating \x1b"), status.doing("generating"):
        for second in range(1, 3601):
            clock.now = second
            status.count_tokens("generating", 1200)
            lines.remind_if_due()
    printed = capsys.readouterr().out.splitlines()
    assert printed[:3] == [
        r"[0 s] evaluating \x1b",
        "[0 s] generating",
        r"[5 s] still evaluating \x1b, generating at 1,200 tokens/s",
    ]
    assert 12 <= len(printed) <= 20


def test_reminders_come_while_the_work_says_nothing(monkeypatch):
    reminded = threading.Event()
    monkeypatch.setattr(status_lines, "FIRST_REMINDER", 0.01)
    monkeypatch.setattr(StatusLines, "_print", lambda _, text: text == "still waiting" and reminded.set())
    with StatusLines(stderr=True), status.doing("waiting"):
        assert reminded.wait(60)


def test_a_terminals_bar_says_it_in_place_of_lines(clock, capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    with StatusLines(stderr=False), Progress(tandem.load_config({"model": {"name": "tiny"}})) as shown:
        shown.on_start(TrainerState(total_steps=30))
        shown.bar.update(shown.task, description="1:02:01 left")
        with status.doing("evaluating"), status.doing("generating"):
            clock.now += 2
            status.count_tokens("generating", 2700)
            shown.bar.refresh()
    out = capsys.readouterr().out
    assert re.search("━.* left evaluating, generating at 1,350 tokens/s", out) and "s] generating" not in out
    assert not status_lines.live_bar.is_set()


def test_compiling_is_announced_but_not_reading_the_cache(tmp_path, heard, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    out = torch.zeros(1, dtype=torch.int64)
    for _ in range(2):
        Kernel(set_to_seven)(out)
    assert out.item() == 7
    assert [activity.text for activity in heard] == ["compiling the CPU kernels for the first run"]


@pytest.mark.parametrize(
    ("cached", "verb"),
    [
        ([], "downloading"),
        (["model-00001-of-00002.safetensors", "model.safetensors.index.json"], "downloading"),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], "loading"),
        (["model.safetensors"], "loading"),
    ],
)
def test_weights_that_the_hubs_cache_lacks_are_said_to_be_downloading(tmp_path, heard, monkeypatch, cached, verb):
    snapshot = tmp_path / "models--some--model" / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    for name in ("config.json", *cached):
        (snapshot / name).write_text('{"model_type": "llama"}')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(loading.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: 1 / 0)
    with pytest.raises(tandem.InputError, match="weights"):
        loading.load_model(ModelConfig(name="some/model", revision="0" * 40))
    *before, last = (activity.text for activity in heard)
    assert (set(before), last) == ({"loading the config of some/model"}, f"{verb} the weights of some/model")
