"""Runs a command, and makes sure that nothing that it started is left."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil

MARK = "TANDEM_TEST_MARK"


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.environ().get(MARK) == mark else []
    return found


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (answer := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return answer


def run_alone(*command, **variables):
    mark = uuid.uuid4().hex
    try:
        environment = {**os.environ, **variables, MARK: mark}
        done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=400)
        assert wait_until(lambda: not marked(mark), 30), [process.cmdline() for process in marked(mark)]
        return done
    finally:
        for process in marked(mark):
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(count):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *where]
