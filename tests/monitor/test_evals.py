"""The held-out samples that a run and `tandem eval` save."""

import datetime
import json
import shutil
from statistics import fmean

import pytest

import tandem
from tandem.cli import main
from tandem.run.folder import write_samples
from tandem.types import Prompt
from tests.support import answers, read_lines


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_evaluation_has_its_samples_and_a_resume_drops_those_that_it_undoes(real):
    assert names(real.killed / "evals") == ["step-000000.jsonl", "step-000005.jsonl"]
    assert names(real.resumed / "evals") == ["step-000000.jsonl", "step-000004.jsonl", "step-000006.jsonl"]
    rows = read_lines(real.config.with_name("rows.jsonl"))
    training = read_lines(real.resumed / "rollouts/step-000001.jsonl")[0]
    for metrics in (line for line in read_lines(real.resumed / "metrics.jsonl") if "eval/reward" in line):
        lines = read_lines(real.resumed / f"evals/step-{metrics['step']:06d}.jsonl")
        assert fmean(line["completion"].count("a") for line in lines) == metrics["eval/reward"]
        assert [{"prompt": line["prompt"], **line["columns"]} for line in lines] == rows
        assert lines[0].keys() == training.keys()


def test_a_restart_moves_them_aside_and_leaves_the_users_own_files(real, tmp_path):
    folder = shutil.copytree(real.killed, tmp_path / "run")
    (folder / "evals/notes.txt").touch()
    overrides = {"run.dir": folder, "run.steps": 1, "run.save_rollouts": False}
    tandem.train(tandem.load_config(real.config, overrides), restart=True)
    assert names(folder / "previous/1/evals") == names(real.killed / "evals")
    assert names(folder / "evals") == ["notes.txt"]


def test_eval_saves_what_the_run_saved_and_says_what_it_does_beside_its_json(real, tmp_path, capsys):
    target = tmp_path / "new" / "samples.jsonl"
    assert main(["eval", str(real.config), "--output", str(target)]) == 0
    assert target.read_bytes() == (real.resumed / "evals/step-000000.jsonl").read_bytes()
    printed = capsys.readouterr()
    assert "eval/reward" in json.loads(printed.out) and "] generating" in printed.err


@pytest.mark.parametrize(
    ("name", "message"),
    [("rows.jsonl", "other than samples"), ("run", "samples.jsonl"), ("config.toml/a.jsonl", "not a folder")],
)
def test_eval_does_not_write_over_other_things(real, capsys, name, message):
    assert main(["eval", str(real.config), "--output", str(real.config.parent / name)]) == 2
    assert message in capsys.readouterr().err


def test_any_row_is_saved_as_strict_json_of_a_bounded_size(tmp_path):
    row = {"prompt": "q", "answer": "q", "day": datetime.date(2020, 1, 2), "gaps": [float("nan")], "big": [1] * 10**5}
    write_samples(tmp_path / "samples.jsonl", [answers(Prompt([1], "q", row), ["a"])])
    columns = json.loads((tmp_path / "samples.jsonl").read_text(), parse_constant=pytest.fail)["columns"]
    assert list(columns) == ["answer", "day", "gaps", "big"]
    assert columns["gaps"] == [None] and "2020" in columns["day"] and len(columns["big"]) < 2010
