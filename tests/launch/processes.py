"""Runs a command, and makes sure that nothing that it started is left."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tandem.system.network import LOOPBACK, listen
from tests import preloaded

MARK = "TANDEM_TEST_MARK"


def free_port():
    with listen(LOOPBACK) as listener:
        return listener.getsockname()[1]


def marked(mark):
    return _processes(lambda process: process.environ().get(MARK) == mark)


def working_in(folder):
    return _processes(lambda process: process.cwd() == str(folder))


def _processes(is_wanted):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if is_wanted(process):
                found.append(process)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def are_gone(processes):
    return all(is_gone(process.pid) for process in processes)


def wait_until(condition, seconds=300, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (answer := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return answer


def eventually(condition, seconds=120):
    """As `wait_until`, but it fails if the time runs out, and looks often enough to see a passing state."""
    answer = wait_until(condition, seconds, pause=0.03)
    assert answer
    return answer


def run_alone(*command, new_interpreters=False, **variables):
    """In an empty folder, by which its processes are known. A fork's variables cannot be read from outside."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        try:
            if new_interpreters:
                options = {"env": os.environ | variables, "capture_output": True, "text": True, "timeout": 400}
                done = subprocess.run(list(map(str, command)), cwd=folder, **options)
            else:
                done = preloaded.run(command, folder, variables)
            assert wait_until(lambda: not working_in(folder), 30), working_in(folder)
            return done
        finally:
            for process in working_in(folder):
                process.kill()


def torchrun(count):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *where]
