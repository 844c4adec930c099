"""Runs Slurm's commands."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

from tandem.errors import TandemError
from tandem.system.child import die_with_parent

# srun would take the allocation's own shape of tasks from these.
TASK_SHAPE = re.compile(r"(SLURM|SRUN)_(NTASKS|NPROCS|\w+_PER_TASK|CPU_BIND|GPU_BIND|DISTRIBUTION|LABELIO)\w*")


def ask(*command: str, required: bool = True) -> str:
    """Run a command and return what it prints. Unless it is `required`, a failure is an empty answer."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise TandemError(
            f"Cannot run {command[0]}: {error.strerror}. Run this where Slurm is installed, or pass `--slurm none` to "
            "train on this machine."
        ) from None
    if done.returncode and required:
        raise TandemError(f"{command[0]} failed: {done.stderr.strip()}")
    return "" if done.returncode else done.stdout


def show(*thing: str) -> dict[str, str]:
    """Return the fields of `scontrol show`. Where users' text imitates a later field, the first counts."""
    fields = re.findall(r"(\w+)=(\S*)", ask("scontrol", "show", *thing, required=False))
    return dict(reversed(fields))


class JobStep:
    """A job step: one running srun. Its tasks share all that the job has on their nodes."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[str],
        command: Sequence[str],
        *,
        tasks_per_node: int = 1,
        variables: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
        output: IO[Any] | int | None = None,
        errors: int | None = None,
    ) -> None:
        self.name = f"tandem-{name}-{os.getpid()}"
        where = [f"--nodes={len(nodes)}", f"--nodelist={','.join(nodes)}", f"--ntasks={len(nodes) * tasks_per_node}"]
        where += [f"--ntasks-per-node={tasks_per_node}", "--distribution=block"]
        sharing = ["--overlap", "--overcommit", "--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=0"]
        inherited = {name: value for name, value in os.environ.items() if not TASK_SHAPE.fullmatch(name)}
        self.process = subprocess.Popen(
            ["srun", f"--job-name={self.name}", *where, *sharing, *options, *command],
            env={**inherited, "PYTHONUNBUFFERED": "1", **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,  # on Ctrl-C, srun would kill the tasks before they save
            preexec_fn=lambda: die_with_parent(signal.SIGTERM),
        )

    @property
    def is_running(self) -> bool:
        """Whether srun has not exited yet."""
        return self.process.poll() is None

    def tell(self, number: signal.Signals) -> bool:
        """Send a signal to the tasks, and return False if they have not started.

        Sent to srun, SIGTERM would kill them.
        """
        job = os.environ["SLURM_JOB_ID"]
        listed = ask("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i %j", required=False)
        steps = [line.split()[0] for line in listed.splitlines() if line.split()[1:] == [self.name]]
        for step in steps:
            ask("scancel", f"--signal={number.name}", step, required=False)
        return bool(steps)

    def end(self, patience: float) -> None:
        """Wait `patience` seconds for the step to end, and then end it with ever stronger signals."""
        # srun passes SIGUSR1 on by itself, even in a job that is ending, for which Slurm takes no more requests.
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL):
            try:
                self.process.wait(patience)
            except subprocess.TimeoutExpired:
                self.process.send_signal(number)
                patience = 5
        self.process.wait()
