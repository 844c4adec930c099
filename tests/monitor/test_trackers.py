"""Against the real libraries. Weights & Biases stays offline."""

import json
import struct
import sys
from contextlib import suppress

import pytest

import tandem
from tandem.monitor.trackers import check_trackers_installed, trackers
from tandem.types import TrainerState
from tests.monitor.folders import eval_line, step_line


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
            patch.setenv(f"WANDB_{name}", value)
        for name in ("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO", "SAGEMAKER_DISABLE", "DISABLE_GIT"):
            patch.setenv(f"WANDB_{name}", "true")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", home)
        pytest.importorskip("tensorboard")
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()


def read_tensorboard(run_dir):
    """As TensorBoard's server does."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    return lambda name: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(name)]


def read_wandb(run_dir):
    """Everything that `wandb sync wandb/offline-run-*` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    rows = []
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, log_entries(file.read_bytes())):
            if record.HasField("history"):
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
                rows.append((record.history.step.num, row))
    return lambda name: [(step, row[name]) for step, row in rows if name in row]


def log_entries(data):
    """LevelDB's log format after a header of 7 bytes: fragments that never cross a 32 KiB block."""
    position, entry = 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        entry += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield entry
            entry = b""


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
