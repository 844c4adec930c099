import contextlib
import errno
import json
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch

import tandem
from tandem.cli import main
from tandem.model.policy import Policy
from tandem.run import checkpoints
from tandem.system.digest import digest
from tests import preloaded
from tests.launch.processes import wait_until
from tests.support import count_of_a, steps, train, weights

pytestmark = pytest.mark.slow

LAG = {"generator__placement": "shared", "rollout__max_lag": 1}


class At(tandem.Callback):
    """Does something after a step, or after an update."""

    def __init__(self, action, step=None, update=None):
        self.action, self.step, self.update = action, step, update

    def on_step(self, state, metrics, groups):
        if state.step == self.step:
            self.action()

    def on_update(self, state, metrics):
        if state.global_step == self.update:
            self.action()


def crash():
    raise ZeroDivisionError


def train_until(step, project, **settings):
    with pytest.raises(ZeroDivisionError):
        train(project, python={"callbacks": [At(crash, step=step)]}, **settings)


def saved(project, name="run"):
    return sorted(path.name for path in (project.parent / name / "checkpoints").iterdir())


@pytest.mark.parametrize("settings", [{}, LAG | {"lora__rank": 2, "algorithm__beta": 0.1}])
def test_a_finished_run_is_left_alone_until_it_is_made_longer(project, caplog, settings):
    whole, first = train(project, "whole", run__steps=7, **settings), train(project, run__steps=4, **settings)
    stamps = {path: path.stat().st_mtime_ns for path in first.run_dir.rglob("*")}
    for length in (4, 2):
        assert train(project, run__steps=length, run__threads=2, **settings).metrics == first.metrics
    assert caplog.text.count("finished run, which ended at step 4") == 2
    assert stamps == {path: path.stat().st_mtime_ns for path in first.run_dir.rglob("*")}

    longer = train(project, run__steps=7, run__checkpoint_every=1, run__keep_checkpoints=3, **settings)
    assert weights(longer) == weights(whole) and longer.metrics[:4] == first.metrics
    assert [line["reward"] for line in longer.metrics] == [line["reward"] for line in whole.metrics]
    assert saved(project) == ["step-000005", "step-000006", "step-000007"]


def test_a_finished_run_without_a_checkpoint_is_not_overwritten(project):
    before = weights(train(project, run__keep_checkpoints=0))
    with pytest.raises(tandem.InputError, match="no checkpoint to go on from"):
        train(project, run__steps=5)
    assert (project.parent / "run/model/model.safetensors").read_bytes() == before


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize(
    ("settings", "edit", "named"),
    [
        ({"optimizer__lr": 0.5}, None, "optimizer.lr: 0.01 is now 0.5"),
        ({"rollout__max_lag": 1, "generator__placement": "shared"}, None, "rollout.max_lag: 0 is now 1"),
        ({"rewards__0__weight": 2.0}, None, "rewards.0: its code, weight or args"),
        ({}, ("rows.jsonl", '{"prompt": "new", "answer": 1}\n'), "data.train: its contents have changed .*rows.jsonl"),
        ({}, ("rewards.py", "BONUS = 1\n"), "rewards.0: its code.*rewards.py"),
        ({}, ("tiny/chat_template.jinja", " "), "model files: the config, tokenizer or chat template"),
    ],
)
def test_a_change_is_named_and_needs_a_flag(project, settings, edit, named):
    train_until(2, project)
    if edit:
        append(project.parent / edit[0], edit[1])
    with pytest.raises(tandem.InputError, match=f"(?s){named}.*--accept-changes.*--restart"):
        train(project, **settings)
    result = train(project, python={"accept_changes": True}, **settings)
    assert [line["step"] for line in steps(result)] == [1, 2, 3]
    assert steps(result)[-1]["learning_rate"] == settings.get("optimizer__lr", 0.01)
    assert tandem.load_config(result.run_dir / "config-1.toml").optimizer.lr == 0.01
    assert train(project, **settings).metrics == result.metrics


def test_a_checkpoint_cannot_go_on_with_another_model(project):
    train_until(2, project)
    with pytest.raises(tandem.InputError, match=r"(?s)lora\.rank: unset is now 2.*Pass --restart"):
        train(project, python={"accept_changes": True}, lora__rank=2)
    file = project.parent / "tiny/model.safetensors"
    safetensors.torch.save_file({name: w * 2 for name, w in safetensors.torch.load_file(file).items()}, file)
    with pytest.raises(tandem.InputError, match=r"model\.name: its contents have changed"):
        train(project)


def test_the_length_matters_only_to_a_rate_that_decays(project):
    train_until(2, project, optimizer__schedule="linear")
    with pytest.raises(tandem.InputError, match=r"run\.steps: 3 is now 4"):
        train(project, optimizer__schedule="linear", run__steps=4)
    train_until(2, project, name="constant")
    assert len(train(project, "constant", run__steps=4).metrics) == 4


def test_batches_in_flight_are_sampled_anew_once_the_rewards_have_changed(project):
    train_until(1, project, **LAG)
    result = train(project, python={"accept_changes": True}, rewards__0__weight=10.0, **LAG)
    assert 0 < result.metrics[1]["reward"] == pytest.approx(10 * result.metrics[1]["rewards/count_of_a/mean"])


def test_what_python_supplies_is_compared_too(project):
    def rewards(factor):
        return lambda completions, **kwargs: [factor * score for score in count_of_a(completions)]

    first = train(project, python={"rewards": rewards(2), "dataset": ["a", "b"]})
    assert train(project, python={"rewards": rewards(2), "dataset": ["a", "b"]}).metrics == first.metrics
    for python in ({"rewards": rewards(3), "dataset": ["a", "b"]}, {"rewards": rewards(2), "dataset": ["a", "c"]}, {}):
        with pytest.raises(tandem.InputError, match="would alter"):
            train(project, python=python)


def test_a_moved_project_goes_on_under_other_incidental_settings(project, usual_weights, tmp_path_factory):
    train_until(2, project)
    moved = shutil.copytree(project.parent, tmp_path_factory.mktemp("moved") / "project") / project.name
    moved.with_name("rows.jsonl").write_bytes(moved.with_name("rows.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    result = train(moved, run__threads=2, generator__max_batch_size=2, rewards__0__timeout=5.0)
    assert weights(result) == usual_weights()


def test_two_processes_cannot_share_a_folder(project):
    def second():
        with pytest.raises(tandem.InputError, match="another process is training"):
            train(project, restart=True)

    assert len(train(project, python={"callbacks": [At(second, step=1)]}).metrics) == 3


def test_files_that_are_not_a_runs_are_never_moved(project):
    with pytest.raises(tandem.InputError, match=r"config\.toml is not from a Tandem run"):
        train(project, ".", restart=True)
    assert project.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["between updates", "in a reward"])
def test_a_signal_saves_and_exits(project, usual_weights, caplog, number, moment):
    settings, send = {"algorithm__iterations": 2, "run__steps": 4}, [True]

    def reward(completions, trainer_state, **kwargs):
        if moment == "in a reward" and trainer_state.step == 2 and send and send.pop():
            signal.raise_signal(number)
        return count_of_a(completions)

    between = [At(lambda: signal.raise_signal(number), update=3)] if moment == "between updates" else []
    with pytest.raises(KeyboardInterrupt, match=number.name):
        train(project, python={"rewards": reward, "callbacks": between}, **settings)
    assert saved(project) == ["step-000002"] and "saved at step 2" in caplog.text
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed = train(project, python={"rewards": reward}, **settings)
    assert weights(resumed) == usual_weights(**settings) and len(resumed.metrics) == 4


def test_weights_from_the_middle_of_a_step_are_not_saved(project, usual_weights):
    settings = {"algorithm__iterations": 2, "run__steps": 4, "run__checkpoint_every": 2}
    with pytest.raises(ZeroDivisionError):
        train(project, python={"callbacks": [At(crash, update=7)]}, **settings)
    assert saved(project) == ["step-000002"]
    assert weights(train(project, **settings)) == usual_weights(**settings)


def test_a_failure_in_the_last_evaluation_loses_no_training(project, usual_weights):
    class Failing(tandem.Callback):
        def on_eval(self, state, metrics, groups):
            if state.step:
                crash()

    with pytest.raises(ZeroDivisionError):
        train(project, python={"callbacks": [Failing()]}, data__eval=project.with_name("rows.jsonl"))
    assert weights(train(project, python={"callbacks": [At(crash, update=3)]})) == usual_weights()


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, usual_weights, caplog, damage):
    settings = {"run__steps": 5, "run__checkpoint_every": 2}
    train_until(4, project, **settings)
    newest = project.parent / "run/checkpoints/step-000004"
    file = newest / "manifest.json" if damage == "manifest" else next(newest.rglob("*.distcp"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink() if damage == "delete" else file.write_bytes(data if damage == "flip" else data[:20])
    result = train(project, **settings)
    assert "step-000004 is damaged" in caplog.text and "after step 2" in caplog.text
    assert weights(result) == usual_weights(**settings) and len(result.metrics) == 5
    assert "damaged-step-000004" in saved(project)


def test_no_usable_checkpoint_is_an_error_and_not_a_fresh_start(project):
    train_until(2, project)
    manifest = project.parent / "run/checkpoints/step-000002/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": checkpoints.FORMAT + 1}))
    with pytest.raises(tandem.InputError, match="Upgrade"):
        train(project)
    manifest.unlink()
    with pytest.raises(tandem.TandemError, match=r"Every checkpoint .* is damaged"):
        train(project)


def test_a_full_disk_leaves_the_previous_checkpoint_usable(project, usual_weights, monkeypatch, capsys):
    real = os.fsync

    def fsync(descriptor):
        if any(file.fd == descriptor and "step-000004.partial" in file.path for file in psutil.Process().open_files()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    command = ["train", str(project), "--run.steps", "5", "--run.checkpoint_every", "2", "--run.keep_checkpoints", "1"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main(command) == 1
    assert "the disk is full" in capsys.readouterr().err and saved(project) == ["step-000002"]
    assert main(command) == 0
    assert weights(train(project, run__steps=5)) == usual_weights(run__steps=5)


def test_a_gradient_that_is_not_finite_saves_the_step_before(project, usual_weights, monkeypatch):
    def poison():
        real = Policy.logprobs
        patch.setattr(Policy, "logprobs", lambda *arguments: real(*arguments) * torch.nan)

    with monkeypatch.context() as patch, pytest.raises(tandem.TandemError, match="not finite"):
        train(project, python={"callbacks": [At(poison, step=2)]})
    assert saved(project) == ["step-000002"]
    assert weights(train(project)) == usual_weights()


@pytest.mark.parametrize(("method", "setting"), [("logprobs", "micro_batch_tokens"), ("decode", "cache_gb")])
def test_out_of_memory_names_the_setting_to_lower(project, monkeypatch, method, setting):
    def exhaust():
        monkeypatch.setattr(Policy, method, lambda *_: torch.empty(2**60, dtype=torch.uint8))

    with pytest.raises(tandem.TandemError, match=f"Out of memory.*Lower .*{setting}"):
        train(project, python={"callbacks": [At(exhaust, step=1)]})
    assert saved(project) == ["step-000001"]


def resources_at_steps_101_and_500(project):
    process, seen = psutil.Process(), {}

    class Meter(tandem.Callback):
        def on_step(self, state, metrics, groups):
            if state.step in (101, 500):
                # On a slow disk, the last checkpoint is still being written.
                wait_until(lambda: not any("checkpoint" in thread.name for thread in threading.enumerate()))
                seen[state.step] = (process.memory_info().rss, process.num_fds(), process.num_threads())

    settings = {"rollout__max_new_tokens": 4, "rollout__prompts_per_step": 2, "algorithm__beta": 0.01, **LAG}
    held_out = {"data__eval": project.with_name("rows.jsonl"), "run__eval_every": 25, "run__checkpoint_every": 20}
    train(project, python={"callbacks": [Meter()]}, run__steps=500, optimizer__lr=1e-4, **settings, **held_out)
    return list(seen.values())


def test_memory_and_file_handles_stay_flat_over_500_steps(project):
    with ProcessPoolExecutor(1, preloaded.context()) as pool:  # here, earlier tests' files may be closed meanwhile
        (early, *handles_early), (late, *handles_late) = pool.submit(resources_at_steps_101_and_500, project).result()
    print(f"resident memory grew by {(late - early) / 1e6:.1f} MB from step 101 to step 500")
    assert late - early < 10e6 and handles_late == handles_early


def test_a_signal_that_a_reward_swallows_still_ends_the_run(project):
    def reward(completions, **kwargs):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        return count_of_a(completions)

    with pytest.raises(KeyboardInterrupt):
        train(project, python={"rewards": reward})
    assert saved(project) == ["step-000001"]


def test_a_forked_child_neither_ignores_sigterm_nor_keeps_the_lock(project):
    def fork():
        child = multiprocessing.get_context("fork").Process(target=lambda: (started.set(), time.sleep(20)))
        child.start()
        started.wait()
        assert not any(file.path.endswith(".lock") for file in psutil.Process(child.pid).open_files())
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    started = multiprocessing.Event()
    train(project, python={"callbacks": [At(fork, update=1)]})
    assert started.is_set()


def test_a_stop_that_an_evaluation_asked_for_is_remembered(project):
    class Stop(tandem.Callback):
        def on_eval(self, state, metrics, groups):
            state.should_stop = state.step == 2

        def on_end(self, state):
            crash()

    settings = {"data__eval": project.with_name("rows.jsonl"), "run__eval_every": 2, "run__checkpoint_every": 2}
    with pytest.raises(ZeroDivisionError):
        train(project, python={"callbacks": [Stop()]}, **settings)
    assert len(steps(train(project, **settings))) == 2


def test_a_run_that_cannot_be_made_longer_stays_finished(project):
    first = train(project)
    (first.run_dir / "checkpoints/step-000003/state.json").write_text("")
    with pytest.raises(tandem.TandemError, match="damaged"):
        train(project, run__steps=5)
    assert train(project).metrics == first.metrics


def test_a_reward_file_that_python_names_is_watched_too(project):
    file = project.with_name("rewards.py")
    python = {"rewards": [tandem.Reward(f"{file}:count_of_a")]}
    train(project, python=python)
    file.write_text(file.read_text().replace('"a"', '"b"'))
    with pytest.raises(tandem.InputError, match=r"rewards\.0"):
        train(project, python=python, run__steps=4)


def test_rows_may_hold_what_json_cannot(project):
    rows = [{"prompt": "a", "grid": {(0, 1): "x"}, "words": {"b", "a"}}]
    train(project, python={"dataset": rows}, **LAG)
    assert len(train(project, python={"dataset": rows}, run__steps=4, **LAG).metrics) == 4
    assert digest([{1, 9}]) == digest([{9, 1}]) and repr({1, 9}) != repr({9, 1})
