"""Runs that end early: by a hang-up, a closed output, divergence, a full disk or a frozen rank."""

import errno
import json
import os
import resource
import signal
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import safetensors.torch

import tandem
from tandem.system.storage import CannotWrite
from tandem.trainer.learner import Learner
from tests import preloaded
from tests.launch.processes import eventually, is_gone
from tests.resume.test_resume import At, saved, train_until
from tests.support import train, weights

pytestmark = pytest.mark.slow

ACCEPT = {"accept_changes": True}


@contextmanager
def hang_up_handled_by(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        yield {"callbacks": [At(lambda: signal.raise_signal(signal.SIGHUP), update=2)]}
        assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_hang_up_saves_unless_it_is_ignored(project, usual_weights):
    with hang_up_handled_by(lambda *_: None) as python, pytest.raises(KeyboardInterrupt, match="SIGHUP"):
        train(project, python=python)
    assert saved(project) == ["step-000002"]
    with hang_up_handled_by(signal.SIG_IGN) as python:
        assert weights(train(project, "nohup", python=python)) == usual_weights()


@pytest.mark.parametrize("opened", [os.pipe, os.openpty])
def test_a_closed_output_saves_even_if_an_update_prints(project, usual_weights, monkeypatch, opened):
    reader, writer = opened()

    def close_and_print():
        os.close(reader)
        print("to nobody", flush=True)
        print("to nobody", file=sys.stderr, flush=True)

    with monkeypatch.context() as patch, open(writer, "w") as out, open(os.dup(writer), "w") as err:  # noqa: PTH123
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        with pytest.raises(KeyboardInterrupt, match="closed standard output"):
            train(project, python={"callbacks": [At(close_and_print, update=2)]})
        assert sys.stdout is out
    assert saved(project) == ["step-000002"]
    assert weights(train(project)) == usual_weights()


@pytest.mark.parametrize(
    "settings",
    [
        {"run__steps": 3},  # the last update is the one that diverges
        {"run__steps": 6},
        {"run__steps": 6, "run__checkpoint_every": 1, "optimizer__lr": 1e8},  # the logits stay finite
    ],
)
def test_diverged_weights_replace_nothing(project, usual_weights, settings):
    sound = weights(train(project, run__steps=2, run__keep_checkpoints=1))
    with pytest.raises(tandem.TandemError, match=r"Lower optimizer\.lr"):
        train(project, python=ACCEPT, run__keep_checkpoints=1, **{"optimizer__lr": 1e30} | settings)
    assert saved(project) == ["step-000002"]
    assert (project.parent / "run/model/model.safetensors").read_bytes() == sound
    assert weights(train(project, python=ACCEPT)) == usual_weights()


def test_diverged_weights_do_not_leave_a_run_without_checkpoints(project):
    settings = {"run__steps": 1, "run__keep_checkpoints": 0, "lora__rank": 2, "optimizer__lr": 1e8}
    with pytest.raises(tandem.TandemError, match="diverged"):
        train(project, **settings)
    assert not (project.parent / "run/model").exists() and not (project.parent / "run/adapter").exists()


def test_diverged_weights_are_not_the_best(project):
    def later_is_better(completions, trainer_state, **kwargs):
        return [trainer_state.step + index % 2 for index in range(len(completions))]

    settings = {"data__eval": project.with_name("rows.jsonl"), "run__eval_every": 1, "eval__keep_best": True}
    with pytest.raises(tandem.TandemError, match="diverged"):
        train(project, python={"rewards": later_is_better}, optimizer__lr=1e5, **settings)
    assert json.loads((project.parent / "run/best/eval.json").read_text())["step"] == 0
    best = safetensors.torch.load_file(project.parent / "run/best/model.safetensors")
    assert all(weight.abs().max() < 10 for weight in best.values())


def test_a_checkpoint_without_room_is_named(project):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    real = Learner.save_state

    def limited(learner, folder):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
        try:
            real(learner, folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CannotWrite, match="step-000001: the disk is full"):
        patch.setattr(Learner, "save_state", limited)
        train(project, run__steps=1)


def test_a_full_disk_is_named_wherever_it_strikes(project):
    def fail():
        raise RuntimeError from OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with pytest.raises(CannotWrite, match=f"{project.parent / 'run'}.*the disk is full"):
        train(project, python={"callbacks": [At(fail, step=1)]})


def test_a_failure_saves_no_weights_that_diverged_just_before(project):
    train_until(1, project, optimizer__lr=1e30)
    assert not (project.parent / "run/checkpoints").exists()


def test_a_second_ctrl_c_ends_a_run_with_a_frozen_rank(project):
    log = project.with_name("log")
    command = [sys.executable, "-m", "tandem", "train", project, "--run.steps", 9999, "--trainer.parallel.shard", 2]
    with preloaded.start(command, log) as process:
        eventually(lambda: (project.parent / "run/rollouts").exists() or not process.is_alive())
        supervised = [child for each in psutil.Process(process.pid).children() for child in each.children()]
        rank = max(supervised, key=lambda child: child.memory_info().rss)
        rank.suspend()
        for _ in range(2):
            time.sleep(0.3)  # or the two would arrive as one
            os.kill(process.pid, signal.SIGINT)
        process.join(120)
        assert process.exitcode == 1, log.read_text()
    assert "Traceback" not in log.read_text() and eventually(lambda: is_gone(rank.pid))
