"""Against the real libraries. Weights & Biases stays offline."""

import sys
from contextlib import suppress

import pytest

import tandem
from tandem.monitor.trackers import check_trackers_installed, trackers
from tandem.types import TrainerState
from tests.monitor.folders import eval_line, step_line
from tests.monitor.trackers import offline_wandb, read_tensorboard, read_wandb  # noqa: F401

pytestmark = pytest.mark.usefixtures("wandb")
READERS = {"tensorboard": read_tensorboard, "wandb": read_wandb}


def attempt(run_dir, names, kept, lines, interrupted=False):
    """One start of a run: it keeps the lines `kept`, and then `lines` are logged."""
    config = tandem.load_config({"model": {"name": "tiny"}, "run": {"report_to": names}})
    done = kept[-1]["step"] if kept else 0
    with suppress(KeyboardInterrupt), trackers(config, run_dir, "c0ffee", done, kept) as opened:
        for line in lines:
            for tracker in opened:
                (tracker.on_step if "reward" in line else tracker.on_eval)(TrainerState(), line, [])
        if interrupted:
            raise KeyboardInterrupt


def test_a_run_that_is_continued_gives_both_what_is_in_metrics_jsonl(project):
    settings = {"run.report_to": list(READERS), "data.eval": project.with_name("rows.jsonl"), "run.eval_every": 2}
    tandem.train(tandem.load_config(project, settings))
    result = tandem.train(tandem.load_config(project, settings | {"run.steps": 5}))
    for read in READERS.values():
        curve = read(result.run_dir)
        for name in ("reward", "grad_norm", "rewards/count_of_a/mean", "step_time", "eval/reward"):
            assert curve(name) == [(line["step"], pytest.approx(line[name])) for line in result.metrics if name in line]
        assert [step for step, _ in curve("reward")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", READERS)
def test_steps_that_are_done_again_appear_once_with_their_new_values(tmp_path, name):
    lines = [eval_line(0), step_line(1, kl=None), step_line(2), eval_line(2), step_line(3), step_line(4)]
    lost = [step_line(step, reward=-1.0) for step in (3, 4, 5)]
    attempt(tmp_path, [name], [], lines[:2], interrupted=True)
    attempt(tmp_path, [name], [], lines[:3] + lost, interrupted=True)
    attempt(tmp_path, [name], lines[:3], lines[3:])
    curve = READERS[name](tmp_path)
    assert curve("reward") == [(step, pytest.approx(step / 100)) for step in (1, 2, 3, 4)]
    assert [step for step, _ in curve("eval/reward")] == [0, 2]
    assert [step for step, _ in curve("kl")] == [2, 3, 4]


def test_tensorboard_gets_the_steps_from_before_it_was_turned_on_and_each_step_at_once(tmp_path):
    def lines():
        yield step_line(3)
        assert [step for step, _ in read_tensorboard(tmp_path)("reward")] == [1, 2, 3]

    attempt(tmp_path, ["tensorboard"], [step_line(1), step_line(2)], lines())


def test_wandb_is_sent_only_what_its_server_lacks(tmp_path, wandb, monkeypatch):
    """Offline every run starts at step 0, so the test stands in for the server's answer."""
    lines = [step_line(1), step_line(2), eval_line(2), step_line(3)]
    attempt(tmp_path, ["wandb"], [], lines[:2], interrupted=True)
    assert [step for step, _ in read_wandb(tmp_path)("reward")] == [1]
    monkeypatch.setattr(wandb.Run, "step", 2)
    attempt(tmp_path, ["wandb"], lines[:2], lines[2:])
    curve = read_wandb(tmp_path)
    assert [step for step, _ in curve("reward") + curve("eval/reward")] == [2, 3, 2]


def test_a_run_that_was_deleted_on_wandb_is_followed_by_one_with_the_whole_history(tmp_path, wandb, monkeypatch):
    lines = list(map(step_line, (1, 2, 3)))
    attempt(tmp_path, ["wandb"], [], lines[:1])
    ids = []

    def init(id, real=wandb.init, **settings):
        ids.append(id)
        if id == "c0ffee":
            raise wandb.errors.CommError("It was deleted.")
        return real(id=id, **settings)

    monkeypatch.setattr(wandb, "init", init)
    attempt(tmp_path, ["wandb"], lines[:1], lines[1:2])
    assert [step for step, _ in read_wandb(tmp_path)("reward")] == [1, 2]
    attempt(tmp_path, ["wandb"], lines[:2], lines[2:])
    assert ids == ["c0ffee", ids[1], ids[1]]


def test_wandb_gets_no_credential_from_the_config_or_the_command_line(tmp_path, wandb, monkeypatch):
    flags = '["--any", "hunter2"]'
    (tmp_path / "config.toml").write_text(f'generator.args = {flags}\nmodel.name = "kept"')
    monkeypatch.setattr(sys, "argv", ["tandem", "train", "config.toml", "--generator.args", flags])
    for name in ("x_disable_meta", "x_disable_machine_info"):
        monkeypatch.setattr(wandb.setup().settings, name, False)
        monkeypatch.delenv(f"WANDB_{name.upper()}")
    attempt(tmp_path, ["wandb"], [], [step_line(1)])
    (run,) = tmp_path.glob("wandb/offline-run-*")
    sent = b"".join(file.read_bytes() for file in [*run.glob("*.wandb"), *run.glob("files/*")])
    assert b"kept" in sent and b"hunter2" not in sent


def test_a_tracker_that_fails_is_dropped_and_one_that_cannot_start_names_the_fix(tmp_path, wandb, monkeypatch, caplog):
    def fail(*_, **__):
        raise wandb.errors.UsageError("Out of order.")

    monkeypatch.setattr(wandb.Run, "log", fail)
    attempt(tmp_path, list(READERS), [], list(map(step_line, (1, 2, 3, 4))))
    assert caplog.text.count("wandb failed") == 1
    assert len(read_tensorboard(tmp_path)("reward")) == 4
    monkeypatch.setattr(wandb, "init", fail)
    with pytest.raises(tandem.InputError, match="WANDB_MODE=offline"):
        attempt(tmp_path, ["wandb"], [], [])


@pytest.mark.parametrize("name", READERS)
def test_a_missing_library_names_its_extra_even_beside_a_folder_of_its_logs(tmp_path, monkeypatch, name):
    config = tandem.load_config({"model": {"name": "tiny"}, "run": {"report_to": [name]}})
    check_trackers_installed(config)
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (tmp_path / name).mkdir()
    with pytest.raises(tandem.InputError, match=rf"run.report_to: .*\[{name}\] extra"):
        check_trackers_installed(config)
