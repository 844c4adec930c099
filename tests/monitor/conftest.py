"""Real run folders, which are trained once for all the tests here. No test may change them."""

import contextlib
import io
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tandem.cli import main
from tests import preloaded

SETTINGS = """
model = {name = "tiny", kernels = "stock"}
data = {train = "rows.jsonl", eval = "rows.jsonl"}
rewards = [{function = "rewards.py:count_of_a"}]
rollout = {prompts_per_step = 3, group_size = 4, max_new_tokens = 16}
eval.temperature = 1.0
optimizer.lr = 1e-2
run = {dir = "run", steps = 6, checkpoint_every = 3, eval_every = 5}
"""
KILLED_AFTER_STEP_5 = """
import os, signal, tandem
from tandem.cli import main

class Onlooker(tandem.Callback):
    def on_step(self, state, metrics, groups):
        if state.step == 4:
            assert main(["report", "run", "--output", "live.html"]) == 0

    def on_eval(self, state, metrics, groups):
        if state.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

tandem.train("config.toml", callbacks=[Onlooker()])
"""


@pytest.fixture(scope="session")
def real(original_project, tmp_path_factory):
    """A run that was reported while live, killed, and resumed with other code and lr; and one of the first release."""
    folder = shutil.copytree(original_project, tmp_path_factory.mktemp("real"), dirs_exist_ok=True)
    (folder / "config.toml").write_text(SETTINGS)
    (folder / "script.py").write_text(KILLED_AFTER_STEP_5)
    first = preloaded.run([sys.executable, "script.py"], cwd=folder)
    assert first.returncode == -signal.SIGKILL, first.stderr
    shutil.copytree(folder / "run", folder / "killed")

    with (folder / "rewards.py").open("a") as file:
        file.write("# edited\n")
    flags = ["--accept-changes", "--optimizer.lr", "0.02", "--run.eval_every", "4"]
    with contextlib.redirect_stdout(io.StringIO()) as second:
        assert main(["train", str(folder / "config.toml"), *flags]) == 0
    return SimpleNamespace(
        config=folder / "config.toml",
        live_page=folder / "live.html",
        killed=folder / "killed",
        resumed=folder / "run",
        released=shutil.copytree(Path(__file__).parents[1] / "resume/format-1/run", folder / "released"),
        first_output=first.stdout,
        second_output=second.getvalue(),
    )
