"""The wheel, installed and run away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import save_tiny_model

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_starter_project_trains_from_an_installed_wheel(tmp_path):
    site = tmp_path / "site"

    def run(*words, cwd=tmp_path):
        done = subprocess.run(words, cwd=cwd, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    # The wheel is built from the source archive, so a file that either of them lacks is missed.
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", tmp_path, cwd=ROOT)
    pip, alone = [sys.executable, "-m", "pip", "--no-cache-dir"], ["--no-index", "--no-deps"]
    run(*pip, "wheel", *alone, "--no-build-isolation", *tmp_path.glob("*.tar.gz"))
    run(*pip, "install", *alone, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    assert run(sys.executable, "-c", "import tandem; print(tandem.__file__)").startswith(str(site))

    run(site / "bin/tandem", "init", "task")
    save_tiny_model(tmp_path / "tiny")
    quick = ["--model.name", "tiny", "--run.steps", "2", "--eval.max_prompts", "4"]
    # The exact kernels would be compiled again for their new place.
    out = run(site / "bin/tandem", "train", "task/config.toml", *quick, "--model.kernels", "stock")
    assert "step 2/2" in out
    assert (tmp_path / "task/run/model/model.safetensors").exists()
    assert "class Chart" in (tmp_path / "task/run/report.html").read_text()
