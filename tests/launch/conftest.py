import os

import pytest

import tandem
from tests.launch.shapes import save_shape


@pytest.fixture
def configured(tmp_path):
    """Makes the config of a model that has no weights, from overrides."""

    def make(overrides=None, model="llama-3.1-8b"):
        values = {"model": {"name": save_shape(tmp_path, model)}, "run": {"dir": tmp_path / "run"}}
        return tandem.load_config(values, overrides)

    return make


@pytest.fixture
def environment(monkeypatch):
    """A copy of the environment, as Tandem sees it, with no limit on threads and no Slurm job."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "SLURM_"))}
    monkeypatch.setattr(os, "environ", kept)
    return kept


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on the PATH in the place of a real program."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(name, body):
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)

    return install
