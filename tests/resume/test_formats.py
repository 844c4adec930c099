"""Run folders of each stored format. The fixtures are frozen: they stand for users' folders, so never edit one."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tandem
from tandem.cli import main
from tandem.run import repeater
from tandem.run.checksums import checksums
from tests.support import steps

# The steps of each run. It was killed before the last, one step after its checkpoint.
# The first release wrote format-1. make_fixture.py says what those of format 2 hold.
FIXTURES = {"format-1": 4, "format-1-8a08b22": 4, "format-2": 4, "format-2-images": 5}


def copy_of(fixture, tmp_path):
    return shutil.copytree(Path(__file__).with_name(fixture), tmp_path / "project")


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def assert_has_expected_weights(result, project):
    expected = safetensors.torch.load_file(project / "expected.safetensors")
    actual = safetensors.torch.load_file(result.model_dir / "model.safetensors")
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)  # processors differ in their last bits


@pytest.mark.parametrize(("fixture", "last"), FIXTURES.items())
def test_a_stored_run_resumes_and_its_whole_folder_survives(fixture, last, tmp_path):
    project = copy_of(fixture, tmp_path)
    stored = Path(__file__).with_name(fixture) / "run"
    assert main(["export", str(project / "run"), str(tmp_path / "exported")]) == 0
    config = tandem.load_config(project / "config.toml", {"run.keep_checkpoints": 3})
    result = tandem.train(config)

    assert_has_expected_weights(result, project)
    assert [line["step"] for line in steps(result)] == list(range(1, last + 1))
    kept = [line for line in lines(stored / "metrics.jsonl") if line["step"] <= last - 2]
    for old, new in zip(kept, lines(result.run_dir / "metrics.jsonl"), strict=False):
        assert old.items() <= new.items() and new["kind"] == ("step" if "loss" in old else "eval")
    for file in filter(Path.is_file, stored.rglob("*")):
        name = file.relative_to(stored)
        if str(name) == f"rollouts/step-{last - 1:06d}.jsonl":  # written again, from the batch in the checkpoint
            for old, new in zip(lines(file), lines(result.run_dir / name), strict=True):
                assert old.items() <= new.items()
        elif len(name.parts) > 1 and name.parts[0] not in ("best", "model-settings"):  # which may be written again
            assert (result.run_dir / name).read_bytes() == file.read_bytes(), name
    assert not (result.run_dir / "previous").exists()
    assert tandem.train(config).metrics == result.metrics
    assert main(["report", str(result.run_dir)]) == 0


@pytest.mark.parametrize(
    ("fixture", "run", "step"),
    [("format-1", "run", 1), ("format-1-8a08b22", "run", 2), ("format-2-images", "parent", 2)],
)
def test_a_fork_of_a_stored_run_ends_as_that_run_did(fixture, run, step, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(repeater, "CHECKED", ["learning_rate"])  # the others' last bits depend on the processor
    project = copy_of(fixture, tmp_path)
    assert main(["fork", str(project / run), str(project / "fork"), "--step", str(step)]) == 0
    result = tandem.train(tandem.load_config(project / "config.toml", {"run.dir": project / "fork"}))
    assert_has_expected_weights(result, project)
    assert "Going on with a change" not in caplog.text


def test_a_stored_run_that_had_finished_is_left_alone(tmp_path, caplog):
    project = copy_of("format-2-images", tmp_path)
    result = tandem.train(tandem.load_config(project / "config.toml", {"run.dir": project / "parent"}))
    assert "holds a finished run" in caplog.text and len(steps(result)) == 5


def test_a_run_of_an_earlier_release_is_told_what_differs(tmp_path, caplog):
    project = copy_of("format-1-8a08b22", tmp_path)
    for _ in range(2):
        tandem.train(project / "config.toml")
    assert caplog.text.count("on_timeout") == caplog.text.count("rollout.on_failure") == 1


def test_a_finished_run_of_format_1_may_have_a_newer_report(tmp_path, caplog):
    run = copy_of("format-1-8a08b22", tmp_path) / "run"
    shutil.copytree(run / "best", run / "model")
    finished = {"finished_step": 4, "crc32": checksums(run, ["model"]) | {"report.html": 0}}
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | finished))
    tandem.train(run.with_name("config.toml"))
    assert "holds a finished run" in caplog.text


@pytest.mark.parametrize(
    ("file", "named"),
    [("play.py", "rollout.agent.*rewards.0"), ("rows.jsonl", "data.train"), ("tiny/model.safetensors", "model.name")],
)
def test_a_change_since_an_earlier_release_stopped_is_named(file, named, tmp_path):
    project = copy_of("format-1-8a08b22", tmp_path)
    data = (project / file).read_bytes()
    (project / file).write_bytes(data[:-1] + b"!" if "tiny" in file else data + data.splitlines(True)[-1])
    before = checksums(project / "run")
    with pytest.raises(tandem.InputError, match=f"(?s)would alter.*{named}"):
        tandem.train(project / "config.toml")
    assert checksums(project / "run").items() >= before.items()


@pytest.mark.parametrize("values", [{"revision": "x"}, {"digests": None}, {"config": []}, {"finished_step": []}])
def test_a_run_json_with_wrong_values_is_named(tmp_path, values):
    project = copy_of("format-1", tmp_path)
    file = project / "run/run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))
    with pytest.raises(tandem.InputError, match=r"cannot read .*run\.json"):
        tandem.train(project / "config.toml")


def test_a_checkpoints_index_cannot_run_code(tmp_path, capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    project = copy_of("format-1", tmp_path)
    checkpoint = project / "run/checkpoints/step-000002"
    (checkpoint / "tensors/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    manifest = {"format": 1, "crc32": checksums(checkpoint, ["state.json", "tensors"])}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    for command in (["train", project / "config.toml"], ["export", project / "run", tmp_path / "out"]):
        assert main(list(map(str, command))) == 1
        assert "mkdir, which is no part of an index" in capsys.readouterr().err
    assert not (tmp_path / "made").exists()
