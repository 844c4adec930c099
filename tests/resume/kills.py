"""Kills runs at seeded moments, starts them again, and compares them with runs that were left alone.

    python -m tests.resume.kills KILLS [SCENARIO ...]

Each attempt is a fork of this process, which has already paid for the imports.
"""

import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import tandem
from tandem.run import saver
from tests.resume.compare import differences
from tests.support import write_project

STEPS = 8
KL, MU = {"algorithm.beta": 0.1}, {"algorithm.iterations": 2, "algorithm.updates_per_batch": 2}
SCENARIOS = {
    "plain": {"optimizer.schedule": "cosine", "optimizer.warmup_steps": 2},
    "lag-1-kl": {"rollout.max_lag": 1, "generator.placement": "shared", **KL},
    "lag-2-lora-mu": {"rollout.max_lag": 2, "generator.placement": "shared", "lora.rank": 4, **KL, **MU},
    "resampling": {"rollout.resample_rounds": 2, "rollout.max_new_tokens": 4, **MU},
    "lag-1-server": {"rollout.max_lag": 1, "generator.placement": "separate", **KL},
    "lag-2-server-lora": {"rollout.max_lag": 2, "generator.placement": "separate", "lora.rank": 4, **KL},
    "two-shards": {"trainer.parallel.shard": 2, **KL},
    "two-replicas-lora": {"trainer.parallel.replicas": 2, "lora.rank": 4, **MU},
}


class Clock(tandem.Callback):
    """Writes down how long the loop takes, or kills the process some seconds into it."""

    def __init__(self, file, fatal_seconds=None):
        self.file, self.fatal_seconds = file, fatal_seconds

    def on_start(self, state):
        self.started = time.monotonic()
        if self.fatal_seconds is not None:
            threading.Timer(self.fatal_seconds, die).start()

    def on_end(self, state):
        if not self.file.exists():
            self.file.write_text(str(time.monotonic() - self.started))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(count, folder):
    """Most of them belong to saves, which a timer would seldom hit."""
    remaining = itertools.count(count, -1)
    trainer = os.getpid()  # a rank that is forked from it keeps the hook

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
        if changes and os.getpid() == trainer and str(folder) in str(arguments[0]) and next(remaining) == 0:
            die()

    sys.addaudithook(watch)


def attempt(config, clock, file_operations=None):
    """Whether it was killed."""
    if (child := os.fork()) == 0:
        try:
            gc.freeze()  # or a collection copies every page of the parent
            os.setpgid(0, 0)
            saver.GRACE = 0  # so that steps overlap with the writing of checkpoints, as on a slow disk
            if file_operations is not None:
                die_at_file_operation(file_operations, config.run.dir)
            tandem.train(config, callbacks=[clock])
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"{config.run.dir} failed with {status}"
    return bool(status)


def run_scenario(project, name, kills):
    folder, rng = project.parent, random.Random(name)
    common = {"run.steps": STEPS, "run.checkpoint_every": 2, "run.eval_every": 3, "data.eval": folder / "rows.jsonl"}

    def config(label):
        return tandem.load_config(project, common | SCENARIOS[name] | {"run.dir": folder / f"{name}-{label}"})

    seconds = folder / f"{name}.seconds"
    attempt(config("alone"), Clock(seconds))
    done, in_saves, runs = 0, 0, 0
    while done < kills:
        runs += 1
        while done < kills:
            timed = Clock(seconds, rng.uniform(0, 0.5) * float(seconds.read_text()))
            how = (timed,) if rng.random() < 0.5 else (Clock(seconds), rng.randrange(45))
            if not attempt(config(runs), *how):
                break
            done += 1
            in_saves += any(path.is_dir() for path in (folder / f"{name}-{runs}").rglob(".*.partial"))
        attempt(config(runs), Clock(seconds))
        found = differences(folder / f"{name}-alone", folder / f"{name}-{runs}")
        assert not found, f"{name}: run {runs} differs from the one left alone: {found}"
    return f"| {name} | {done} | {in_saves} | {runs} | identical |"


def main(kills, *names):
    results = sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        project = write_project(Path(folder))
        tandem.train(tandem.load_config(project, {"lora.rank": 2, "run.threads": 1}))
        print("| Scenario | Kills | In a save | Runs | Result |\n|---|--:|--:|--:|---|", file=results, flush=True)
        for name in names or SCENARIOS:
            print(run_scenario(project, name, int(kills)), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
