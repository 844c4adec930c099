"""Runs Slurm's commands."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence

from tandem.errors import TandemError
from tandem.system.child import die_with_parent

# From these, srun would take the whole allocation's shape of tasks and GPUs for that of a step on one node.
ALLOCATION_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS|NPROCS|GPUS|GRES|\w+_PER_(TASK|GPU)|CPU_BIND|GPU_BIND|DISTRIBUTION|LABELIO)\w*"
)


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


def nodes_in(listing: str) -> list[str]:
    """Expand a list of nodes such as `n[1-3]`."""
    return ask("scontrol", "show", "hostnames", listing).split()


def allocated_gpus(job: str) -> dict[str, int]:
    """The number of GPUs that the job has on each of its nodes, however it asked for them.

    A whole node may come with more than were asked for on each, and those do not count.
    """
    details = ask("scontrol", "--details", "show", "job", job)
    per_node = re.search(r"^ +TresPerNode=\S*?gpu(?::[\w.-]*?[a-zA-Z][\w.-]*)?[:=](\d+)(?:,|\s)", details, re.MULTILINE)
    found: dict[str, int] = {}
    for listing, resources in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", details, re.MULTILINE):
        # As in gpu:2(IDX:0-1), or gpu:a100:4(IDX:0,2-4),mps:100. Each GPU has an index, whatever else is said of it.
        total = sum(map(_count_indices, re.findall(r"(?:^|,)gpu\b[^(,]*\(IDX:([\d,-]+)\)", resources)))
        found |= dict.fromkeys(nodes_in(listing), min(total, int(per_node[1])) if per_node else total)
    return found


def _count_indices(indices: str) -> int:
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", indices))


class JobStep:
    """A job step: one running srun, with one task on one node. The task has all the job's CPUs and memory there."""

    def __init__(
        self,
        name: str,
        node: str,
        command: Sequence[str],
        *,
        gpus: int = 0,
        variables: Mapping[str, str] | None = None,
        output: int | None = None,
    ) -> None:
        self.name = f"tandem-{name}-{os.getpid()}"
        self.node = node
        where = ["--nodes=1", f"--nodelist={node}", "--ntasks=1", "--ntasks-per-node=1"]
        where += [f"--gres=gpu:{gpus}" if gpus else "--gres=none"]  # a step inherits none that the job got unasked
        sharing = ["--overlap", "--overcommit", "--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=0"]
        inherited = {name: value for name, value in os.environ.items() if not ALLOCATION_SHAPE.fullmatch(name)}
        self.process = subprocess.Popen(
            ["srun", f"--job-name={self.name}", *where, *sharing, *command],
            env={**inherited, "PYTHONUNBUFFERED": "1", **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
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
