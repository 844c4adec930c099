"""What the batch script runs: it starts `tandem train` on each node, watches them, and requeues the job when due."""

import argparse
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tandem.config.cluster import minutes_of
from tandem.config.files import load_config
from tandem.errors import InputError, TandemError
from tandem.launch.cluster.membership import JOB_HEAD, JOB_NODE_RANK
from tandem.launch.cluster.placement import node_counts
from tandem.launch.slurm.commands import JobStep, allocated_gpus, ask, nodes_in, show
from tandem.launch.slurm.script import seconds_to_save
from tandem.launch.slurm.submission import stamp_of
from tandem.system.network import LOOPBACK, TOKEN_VARIABLE, given_token, join_address
from tandem.system.terminal import printable

POLL_SECONDS = 0.5
SECONDS_TO_FOLLOW = 15  # a run that ends takes its other nodes down first, and then the head
# Slurm sends SIGTERM to every step at once, and the head needs the other nodes in order to finish its step and save.
OUTLASTING_SIGTERM = ["sh", "-c", 'trap "" TERM; exec "$@"', "node"]
FREE_PORT = "import socket; print('tandem-port', socket.create_server(('', 0)).getsockname()[1])"


class SlurmJob:
    """Runs a config inside an allocation: it starts and watches the job steps, and requeues the job when due."""

    def __init__(self, config_file: Path, borrowed: bool) -> None:
        """A `borrowed` allocation is one that Tandem did not submit, so Slurm gives no warning of its end."""
        self.config_file = config_file
        self.borrowed = borrowed
        self.config = load_config(config_file)
        self.id = os.environ["SLURM_JOB_ID"]
        self.token = given_token() or secrets.token_urlsafe()
        self.training, self.generating = node_counts(self.config)
        self.steps: list[JobStep] = []  # by node rank
        self.signalled: int | None = None
        self.deadline = self._deadline() if borrowed else float("inf")
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note)

    def run(self, flags: list[str]) -> int:
        """Train with these flags of `tandem train`, and return the job's exit status."""
        checkpoints = self._checkpoints()
        try:
            status = self._train(flags)
        finally:
            self._take_down()
        if status:
            self._requeue_if_due(advanced=self._checkpoints() != checkpoints)
        return status if status in (0, 2) else 1

    def _train(self, flags: list[str]) -> int:
        names = nodes_in(os.environ["SLURM_JOB_NODELIST"])
        needed = self.training + self.generating
        if len(names) < needed:
            raise InputError(
                f"slurm: {self.training} + {self.generating} nodes are needed, and job {self.id} has {len(names)}. "
                "Lower slurm.trainer_nodes or slurm.generator_nodes, or run this outside the allocation to get a job."
            )
        names = names[:needed]
        host = show("node", names[0]).get("NodeAddr", names[0]) if needed > 1 else LOOPBACK
        variables = {JOB_HEAD: join_address(host, _free_port_on(names[0])), TOKEN_VARIABLE: self.token}
        train = [sys.executable, "-m", "tandem", "train", str(self.config_file), *flags]
        for rank, (node, gpus) in enumerate(zip(names, self._gpus_of(names), strict=True)):
            name = f"{'trainer' if rank < self.training else 'server'}-{node}"
            command = [*OUTLASTING_SIGTERM, *train] if rank else train
            self.steps.append(JobStep(name, node, command, gpus=gpus, variables=variables | {JOB_NODE_RANK: str(rank)}))
        return self._watch()

    def _gpus_of(self, names: list[str]) -> list[int]:
        """Each step gets the job's GPUs on its node, but all that train get as many, as `--gpus` may be uneven."""
        wanted = self.config.cluster.gpus_per_node
        allocated = allocated_gpus(self.id)
        if wanted is not None:  # a node that has fewer will say so
            return [min(wanted, allocated.get(name, wanted)) for name in names]
        if unknown := [name for name in names if name not in allocated]:
            raise InputError(f"cluster.gpus_per_node: set it, as Slurm does not show the job's GPUs on {unknown[0]}.")
        gpus = [allocated[name] for name in names]
        fewest = min(gpus[: self.training])
        if fewest == 0 or fewest == max(gpus[: self.training]):  # the head refuses a mix of nodes with and without
            return gpus
        _say(f"the trainer nodes have {gpus[: self.training]} GPUs, so each uses {fewest}. Ask with --gpus-per-node.")
        return [fewest] * self.training + gpus[self.training :]

    def _watch(self) -> int:
        """The run goes on without a generator node that is lost, unless that was the last one."""
        head = self.steps[0]
        ended: dict[JobStep, float] = {}
        lost: list[JobStep] = []
        asked = False
        while head.is_running:
            time.sleep(POLL_SECONDS)
            for step in (step for step in self.steps[1:] if step not in lost and not step.is_running):
                has_failed = step.process.returncode != 0
                if has_failed and time.monotonic() - ended.setdefault(step, time.monotonic()) > SECONDS_TO_FOLLOW:
                    lost.append(step)
                    _say(
                        f"Tandem has ended on {step.node}, with status {step.process.returncode}. Its output is above."
                    )
            lacks_nodes = set(lost) & set(self.steps[: self.training]) or 0 < self.generating == len(lost)
            if not asked and (self._must_stop() or lacks_nodes):
                asked = head.tell(signal.SIGTERM)
        return head.process.returncode

    def _take_down(self) -> None:
        steps = [step for step in self.steps if step.is_running]
        asked = [step.tell(signal.SIGINT) for step in steps]
        for step, was_asked in zip(steps, asked, strict=True):
            step.end(patience=15 if was_asked else 0)

    def _requeue_if_due(self, advanced: bool) -> None:
        timed_out = self.signalled == signal.SIGUSR1 or time.monotonic() > self.deadline
        job = show("job", self.id)
        if job.get("JobState") != "RUNNING" or not (timed_out or self._is_preempted()):
            return  # it failed, it was cancelled, or Slurm is requeueing it already
        if self.borrowed or job.get("Requeue") != "1":
            _say("the allocation is ending. The same `tandem train` goes on from the last checkpoint.")
        elif timed_out and not advanced and int(os.environ.get("SLURM_RESTART_COUNT", "0")):
            raise TandemError("The time limit came before a step was done, so the job ends here. Raise slurm.time.")
        else:
            _say(f"{'the time limit is near' if timed_out else 'pre-empted'}, so job {self.id} is requeued.")
            ask("scontrol", "requeue", self.id)

    def _is_preempted(self) -> bool:
        return show("job", self.id).get("PreemptTime", "None") != "None"

    def _must_stop(self) -> bool:
        return self.signalled is not None or time.monotonic() > self.deadline

    def _note(self, number: int, _: object) -> None:
        self.signalled = self.signalled or number

    def _deadline(self) -> float:
        left = ask("squeue", "--noheader", f"--jobs={self.id}", "--format=%L", required=False).strip()
        with suppress(ValueError):  # UNLIMITED
            return time.monotonic() + minutes_of(left) * 60 - seconds_to_save(left)
        return float("inf")

    def _checkpoints(self) -> set[Path]:
        return set(Path(str(self.config.run.dir)).glob("checkpoints/step-*"))


def _free_port_on(node: str) -> int:
    """This process may be on a login node. A site's prolog may print too."""
    step = JobStep("port", node, [sys.executable, "-I", "-c", FREE_PORT], output=subprocess.PIPE)
    found = re.search(rb"tandem-port (\d+)", step.process.communicate()[0])
    if not found:
        raise TandemError(f"Python did not start on {node}. Every node needs {sys.executable}.")
    return int(found[1])


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(f"slurm: {printable(text)}", file=sys.stderr, flush=True)


def main() -> int:
    """Run the job that the command line describes. Queued scripts call this module by name, so it must not move."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("config", type=Path)
    parser.add_argument("--borrowed", action="store_true")
    parser.add_argument("--while-stamp", help="pass the other flags to `tandem train` only while the run has this")
    arguments, flags = parser.parse_known_args()
    try:
        job = SlurmJob(arguments.config, arguments.borrowed)
        return job.run(flags if arguments.while_stamp == stamp_of(job.config) else [])
    except TandemError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    raise SystemExit(main())
