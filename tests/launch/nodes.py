"""Starts `tandem train` as the nodes of a cluster, on loopback or on the hosts of `hosts.py`."""

import itertools
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from tests import preloaded
from tests.launch.processes import free_port, wait_until, working_in

TOKEN = "not-for-any-file"
GATED_REWARD = """
import pathlib, time

def count_of_a(completions, trainer_state, **kwargs):
    gate = pathlib.Path(__file__).with_name(f"gate-{trainer_state.step}")
    if gate.exists():  # the run waits here, once, for the test to do something to it
        held = gate.rename(gate.with_suffix(".held"))
        while held.exists():
            time.sleep(0.1)
    return [float(text.count("a")) for text in completions]
"""


@dataclass
class Node:
    process: object
    log: object

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        """Wait for these words."""
        wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output, self.output

    def ends(self, status, text=""):
        self.process.join(300)
        assert self.process.exitcode == status and text in self.output, self.output
        # After its ranks have ended, torchrun logs a traceback of its own if the head's agent is the first to leave.
        own_lines = [line for line in self.output.splitlines() if "torch/distributed/elastic/agent" not in line]
        assert not any("Traceback" in line for line in own_lines), self.output


class Nodes(ExitStack):
    """At the end of its block, no process of any node may be left."""

    def __init__(self, project, count, *flags, hosts=None):
        super().__init__()
        self.project = project
        self.hosts = hosts
        self.head = f"{hosts[0].name}:29400" if hosts else f"127.0.0.1:{free_port()}"
        self.flags = [f"--cluster.nodes={count}", f"--cluster.head={self.head}", *flags]
        self.folder = (project.parent / "nodes").resolve()
        self.folder.mkdir(exist_ok=True)
        self._numbers = itertools.count()
        self.callback(self.assert_all_gone)

    def start(self, rank, *flags, **variables):
        train = ["tandem", "train", self.project, *self.flags, f"--cluster.node_rank={rank}", *flags]
        return self.start_module(rank, *train, **variables)

    def start_module(self, rank, *command, **variables):
        python = self.hosts[rank].python if self.hosts else [sys.executable, "-m"]
        log = self.folder / f"node{rank}-{next(self._numbers)}.log"
        log.write_text("")
        started = preloaded.start([*python, *command], log, None, self.folder, {"TANDEM_TOKEN": TOKEN} | variables)
        return Node(self.enter_context(started), log)

    def assert_all_gone(self):
        wait_until(lambda: not working_in(self.folder), 30)
        left = working_in(self.folder)
        for process in left:
            process.kill()
        assert not left


class Gate:
    """Holds the run in the reward of the step after this one."""

    def __init__(self, project, step):
        (project.parent / "rewards.py").write_text(GATED_REWARD)
        self.file = project.with_name(f"gate-{step}")
        self.file.touch()

    def reached_by(self, head):
        wait_until(lambda: not self.file.exists() or not head.process.is_alive())
        assert not self.file.exists(), head.output

    def open(self):
        self.file.with_suffix(".held").unlink()
