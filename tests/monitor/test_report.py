"""Writing the report: its size, its cache and its command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tandem.cli import main
from tandem.config.keys import all_keys
from tandem.monitor import report
from tandem.monitor.report import blocks, write_report
from tandem.system.redaction import redact
from tests.monitor.folders import sample_lines, step_line, write_lines, write_run


def index_of(page):
    return json.loads(re.search(r'id="index">(.*)</script>', page.read_text())[1])


def held_steps(page):
    return [[int(step) for step, block in run["samples"].items() if block] for run in index_of(page)]


def test_only_what_is_new_is_compressed_and_the_page_is_the_same_as_one_made_from_nothing(tmp_path, monkeypatch):
    folder, page, fresh = write_run(tmp_path / "run", 450), tmp_path / "page.html", tmp_path / "fresh.html"
    write_report([folder], page)
    write_lines(folder / "metrics.jsonl", [step_line(451)], mode="a")
    write_lines(folder / "rollouts/step-000451.jsonl", sample_lines(451))
    write_lines(folder / "rollouts/step-000450.jsonl", sample_lines("done again"))
    packed, pack = [], blocks._pack
    monkeypatch.setattr(blocks, "_pack", lambda value: packed.append(value) or pack(value))
    write_report([folder], page)
    assert len(packed) == 3
    write_report([folder], fresh)
    assert page.read_bytes() == fresh.read_bytes()


@pytest.mark.parametrize("damage", [lambda page: page[: page.index(b'id="blocks"') + 99], lambda page: b"\xff" + page])
def test_a_damaged_earlier_page_is_not_reused(tmp_path, damage):
    page = tmp_path / "report.html"
    write_report([write_run(tmp_path, 3)], page)
    whole = page.read_bytes()
    page.write_bytes(damage(whole))
    write_report([tmp_path], page)
    assert page.read_bytes() == whole


def test_past_the_budget_the_ends_and_round_steps_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "SAMPLES_BUDGET", 24_000)
    folders, page = [write_run(tmp_path / name, 203) for name in "ab"], tmp_path / "page.html"
    write_report(folders, page)
    for held in held_steps(page):
        assert {1, *range(10, 200, 10), *range(194, 204)} <= set(held)
        assert len(held) < 60
    assert main(["report", *map(str, folders), "--steps", "7-120", "--output", str(page)]) == 0
    assert held_steps(page) == [list(range(7, 121))] * 2


def test_a_failed_write_leaves_the_earlier_page_and_a_killed_one_is_cleared_away(tmp_path, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    page = write_run(tmp_path, 2) / "report.html"
    (tmp_path / ".report.html.partial-1").touch()
    write_report([tmp_path], page)
    earlier = page.read_bytes()
    write_run(tmp_path, 3)
    monkeypatch.setattr(Path, "replace", full_disk)
    assert main(["report", str(tmp_path)]) == 1
    assert "No space left" in capsys.readouterr().err
    assert page.read_bytes() == earlier
    assert not list(tmp_path.glob(".*"))


def test_held_out_answers_share_the_budget_and_the_first_is_always_there(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "SAMPLES_BUDGET", 10)
    page = write_run(tmp_path, 9) / "report.html"
    for step in range(10):
        write_lines(tmp_path / f"evals/step-{step:06d}.jsonl", sample_lines(step))
    for flags, held in (([], ["0", "9"]), (["--steps", "4"], ["0", "4"]), (["--steps", "0"], ["0"])):
        assert main(["report", str(tmp_path), *flags]) == 0
        assert [step for step, block in index_of(page)[0]["evals"].items() if block] == held


def test_an_overlay_leaves_the_first_runs_own_page(tmp_path, capsys):
    first, second = (str(write_run(tmp_path / name, 1)) for name in "ab")
    assert main(["report", first]) == main(["report", first, second]) == 0
    own, overlay = map(Path, capsys.readouterr().out.splitlines())
    assert (own.name, len(index_of(own)), len(index_of(overlay))) == ("report.html", 1, 2)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("generator", "urls", ["http://me:hunter2@kept:1", "http://me:hun/ter2@hunter2@kept/kept?any=hunter2"]),
        ("data", "train", [{"path": "https://kept/kept.csv?signature=hunter2", "name": "kept"}]),
        ("generator", "args", ["--anything", "hunter2"]),
        ("slurm", "setup", ["login hunter2"]),
        ("slurm", "options", ["--export=ANY=hunter2"]),
        ("rollout", "tools", ["kept.py:kept", "mcp:server --header 'X-Any: hunter2'"]),
        ("rewards", "args", {"kept": "hunter2", "more": [["any", "hunter2"], {"kept": "hunter2"}]}),
        ("data", "chat_template_args", {"kept": "hunter2"}),
    ],
)
def test_credentials_in_the_config_stay_out_of_the_page_and_the_rest_stays_in(tmp_path, section, key, value):
    write_report([write_run(tmp_path, 1, config={section: {key: value}})], tmp_path / "report.html")
    assert "hunter2" not in (tmp_path / "report.html").read_text()
    assert str(index_of(tmp_path / "report.html")[0]["settings"]).count("kept") == str(value).count("kept")


def test_every_table_of_the_config_that_takes_any_name_is_hidden():
    tables = [key for key, field in all_keys() if "dict[" in str(field.annotation)]
    assert "rewards.args" in tables
    assert {key: redact(key, {"pin": 1234}) for key in tables} == {key: {"pin": "***"} for key in tables}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "no metrics.jsonl"),
        (["."], "Did you mean"),
        (["run/metrics.jsonl"], "not a run folder"),
        (["run", "--steps", "9-3"], "--steps"),
        (["run", "--steps", "last"], "--steps"),
        (["run", "--steps", "7"], "no samples"),
        (["run", "--output", "run/metrics.jsonl"], "--output"),
        (["run", "--output", "run/config.toml/page.html"], "--output"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, words, message):
    write_run(tmp_path / "run", 1)
    monkeypatch.chdir(tmp_path)
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))


def test_the_command_needs_no_pytorch(tmp_path):
    script = "import sys; from tandem.cli import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "report", write_run(tmp_path, 1)], check=True)
    assert (tmp_path / "report.html").exists()
