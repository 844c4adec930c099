"""What the batch script runs: one srun of `tandem train` on every node, and a requeue when the job's time runs out."""

import argparse
import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tandem.config.cluster import minutes_of
from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.launch.cluster.membership import JOB_HEAD
from tandem.launch.cluster.placement import node_counts
from tandem.launch.slurm.script import seconds_to_save
from tandem.launch.slurm.submission import run_command, stamp_of
from tandem.system.child import STOP_SIGNALS
from tandem.system.network import LOOPBACK, TOKEN_VARIABLE, given_token, join_address
from tandem.system.terminal import printable

HEAD_PORTS = range(20_000, 29_000)  # by the job's number; the system hands out none of them by itself
# The other nodes outlast Slurm's signals, since the head needs them in order to save. Only the head's status counts.
ON_EACH_NODE = 'if [ "$SLURM_PROCID" = 0 ]; then exec "$@"; fi; trap "" TERM USR1; "$@" || true'
SRUN_OPTIONS = ["--ntasks-per-node=1", "--overlap", "--overcommit", "--cpu-bind=none", "--export=ALL"]
SRUN_OPTIONS += ["--kill-on-bad-exit=0", "--wait=0"]  # the run goes on without a generator node
# With these, srun would apply the allocation's shape of tasks and GPUs to its one task on each node.
ALLOCATION_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS|NPROCS|GPUS|GRES|\w+_PER_(TASK|GPU)|CPU_BIND|GPU_BIND|DISTRIBUTION|LABELIO)\w*"
)


def run_job(config: Config, arguments: list[str], *, borrowed: bool) -> int:
    """Run `tandem train` with these arguments on the job's nodes, and return the job's exit status.

    A `borrowed` allocation is one that Tandem did not submit, so Slurm gives no warning of its end.
    """
    job = os.environ["SLURM_JOB_ID"]
    checkpoints = Path(str(config.run.dir)) / "checkpoints"
    earlier = set(checkpoints.glob("step-*"))
    srun = _start_srun(config, job, arguments)
    received = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        srun.send_signal(signal.SIGUSR1)  # srun passes this one on, and would kill the tasks for any other

    for number in (*STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, stop)
    if borrowed:
        left = run_command("squeue", "--noheader", f"--jobs={job}", "--format=%L", required=False).strip()
        with suppress(ValueError):  # UNLIMITED
            signal.alarm(max(1, int(minutes_of(left) * 60) - seconds_to_save(left)))
    if (status := srun.wait()) == 0:
        return 0

    facts = _show("job", job)
    timed_out = signal.SIGUSR1 in received or signal.SIGALRM in received
    if facts.get("JobState") != "RUNNING" or not (timed_out or facts.get("PreemptTime", "None") != "None"):
        return 2 if status == 2 else 1  # it failed, it was cancelled, or Slurm is requeueing it already
    if borrowed or facts.get("Requeue") != "1":
        _print_notice("the allocation is ending. The same `tandem train` goes on from the last checkpoint.")
    elif timed_out and set(checkpoints.glob("step-*")) == earlier and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        raise TandemError("The time limit came before a step was done, so the job ends here. Raise slurm.time.")
    else:
        _print_notice(f"{'the time limit is near' if timed_out else 'pre-empted'}, so job {job} is requeued.")
        run_command("scontrol", "requeue", job)
    return 1


def allocated_gpus(job: str) -> dict[str, int]:
    """Count the GPUs that the job has on each of its nodes, however it asked for them.

    A whole node may come with more than were asked for on each, and those do not count.
    """
    details = run_command("scontrol", "--details", "show", "job", job)
    per_node = re.search(r"^ +TresPerNode=\S*?gpu(?::[\w.-]*?[a-zA-Z][\w.-]*)?[:=](\d+)(?:,|\s)", details, re.MULTILINE)
    found: dict[str, int] = {}
    for listing, resources in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", details, re.MULTILINE):
        # As in gpu:2(IDX:0-1), or gpu:a100:4(IDX:0,2-4),mps:100. Each GPU has an index, whatever else is said of it.
        indices = ",".join(re.findall(r"(?:^|,)gpu\b[^(,]*\(IDX:([\d,-]+)\)", resources))
        total = sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", indices))
        found |= dict.fromkeys(_nodes_in(listing), min(total, int(per_node[1])) if per_node else total)
    return found


def _start_srun(config: Config, job: str, arguments: list[str]) -> "subprocess.Popen[bytes]":
    training, generating = node_counts(config)
    nodes = _nodes_in(os.environ["SLURM_JOB_NODELIST"])[: training + generating]
    if len(nodes) < training + generating:
        raise InputError(
            f"slurm: {training} + {generating} nodes are needed, and job {job} has {len(nodes)}. Lower "
            "slurm.trainer_nodes or slurm.generator_nodes, or run this outside the allocation to get a job."
        )
    gpus = _gpus_each(job, nodes, config.cluster.gpus_per_node)
    where = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    where.append(f"--gres=gpu:{gpus}" if gpus else "--gres=none")  # a step inherits none that the job got unasked
    host = _show("node", nodes[0]).get("NodeAddr", nodes[0]) if len(nodes) > 1 else LOOPBACK
    variables = {name: value for name, value in os.environ.items() if not ALLOCATION_SHAPE.fullmatch(name)}
    variables[JOB_HEAD] = join_address(host, HEAD_PORTS[int(job) % len(HEAD_PORTS)])
    variables |= {TOKEN_VARIABLE: given_token() or secrets.token_urlsafe(), "PYTHONUNBUFFERED": "1"}
    train = ["sh", "-c", ON_EACH_NODE, "tandem", sys.executable, "-m", "tandem", "train", *arguments]
    command = ["srun", "--job-name=tandem", *where, *SRUN_OPTIONS, *train]
    return subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)


def _gpus_each(job: str, nodes: list[str], wanted: int | None) -> int:
    """Decide how many GPUs each node uses. It is the same number on all, even if `--gpus` gave some of them more."""
    allocated = allocated_gpus(job)
    if wanted is not None:  # if there are fewer, the nodes will say so
        return min(wanted, *(allocated.get(node, wanted) for node in nodes))
    gpus = [allocated.get(node, -1) for node in nodes]
    if min(gpus) < 0 or min(gpus) == 0 < max(gpus):
        raise InputError(f"cluster.gpus_per_node: set it, as Slurm shows no GPUs on {nodes[gpus.index(min(gpus))]}.")
    if min(gpus) < max(gpus):
        _print_notice(f"the nodes have {gpus} GPUs, so each uses {min(gpus)}. Ask with --gpus-per-node.")
    return min(gpus)


def _show(*thing: str) -> dict[str, str]:
    """Return the fields of `scontrol show`. Of a repeated name the first counts, as later ones may be users' text."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", run_command("scontrol", "show", *thing, required=False))))


def _nodes_in(listing: str) -> list[str]:
    """Expand a list of nodes such as `n[1-3]`."""
    return run_command("scontrol", "show", "hostnames", listing).split()


def _print_notice(text: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(f"slurm: {printable(text)}", file=sys.stderr, flush=True)


def main() -> int:
    """Run the job that the command line describes."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("config")
    parser.add_argument("--borrowed", action="store_true")
    parser.add_argument("--while-stamp", help="pass the other flags to `tandem train` only while the run has this")
    arguments, flags = parser.parse_known_args()
    try:
        config = load_config(arguments.config)
        flags = flags if arguments.while_stamp == stamp_of(config) else []
        return run_job(config, [arguments.config, *flags], borrowed=arguments.borrowed)
    except TandemError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    raise SystemExit(main())
