"""The tests' own way to run a command. If it missed a failure or a process that is left, so would they."""

import sys

import pytest

from tests import preloaded
from tests.launch import processes


@pytest.mark.parametrize(
    ("code", "status", "errors"),
    [("", 0, ""), ("sys.exit(3)", 3, ""), ("sys.exit('no')", 1, "no"), ("1 / 0", 1, "ZeroDivisionError")],
)
def test_a_fork_ends_as_an_interpreter_would(code, status, errors):
    script = f"import os, sys; print(sys.argv[1], os.environ['WORD']); {code}"
    done = preloaded.run([sys.executable, "-c", script, "one"], variables={"WORD": "two"})
    assert (done.returncode, done.stdout) == (status, "one two\n")
    assert errors in done.stderr and bool(errors) == bool(done.stderr)


def test_a_forked_child_that_is_left_behind_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "wait_until", lambda condition, _: condition())
    (tmp_path / "child.py").write_text("import time; time.sleep(600)")
    script = "import subprocess, sys; subprocess.Popen([sys.executable, sys.argv[1]], start_new_session=True)"
    with pytest.raises(AssertionError, match=r"psutil\.Process"):
        processes.run_alone(sys.executable, "-c", script, tmp_path / "child.py")
