"""What the batch script runs: it starts the servers and the trainer, watches them, and takes everything down."""

import argparse
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tandem.config.cluster import minutes_of
from tandem.config.files import load_config
from tandem.errors import InputError, TandemError
from tandem.launch.devices import JOB_URLS
from tandem.launch.slurm.commands import JobStep, ask, show
from tandem.launch.slurm.nodes import JobPlacement, place_job
from tandem.launch.slurm.script import seconds_to_save
from tandem.launch.slurm.submission import stamp_of
from tandem.launch.slurm.survey import Node, survey
from tandem.system.network import TOKEN_VARIABLE, url_of
from tandem.system.terminal import printable
from tandem.types import DeviceAssignment

AS_A_RANK = ["sh", "-c", 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"', "rank"]
POLL_SECONDS = 0.5
# Slurm sends SIGTERM to every step at once, and the trainer may need its servers to finish its last step.
OUTLASTING_SIGTERM = ["sh", "-c", 'trap "" TERM; exec "$@"', "server"]


class ServerStep:
    """A job step that runs `tandem serve` on a generator node."""

    def __init__(self, config_file: Path, node: Node, index: int, assignment: DeviceAssignment, token: str) -> None:
        self.node = node
        self.port = node.ports[index]
        self.url = url_of(node.address, self.port)
        self._http = httpx.Client(timeout=5, trust_env=False)  # not through the site's proxy
        self.log = config_file.with_name(f"server-{node.name}-{index}.log")
        # Through `env`, because Slurm sets the visible devices anew for each step.
        device_variables = [f"OMP_NUM_THREADS={assignment.threads}"]
        device_variables += [f"CUDA_VISIBLE_DEVICES={','.join(assignment.devices)}"] if assignment.devices else []
        serve = [sys.executable, "-m", "tandem", "serve", str(config_file), "--run.threads", str(assignment.threads)]
        with self.log.open("ab") as log:
            self.step = JobStep(
                f"server-{node.name}-{index}",
                [node.name],
                [
                    *OUTLASTING_SIGTERM,
                    "env",
                    *device_variables,
                    *serve,
                    "--host",
                    node.address,
                    "--port",
                    str(self.port),
                ],
                variables={TOKEN_VARIABLE: token},
                output=log,
                errors=subprocess.STDOUT,
            )

    def is_healthy(self) -> bool:
        """Whether it has loaded its model and answers."""
        try:
            return self._http.get(f"{self.url}/health").status_code == 200
        except httpx.HTTPError:
            return False

    def exit_report(self) -> str:
        """Say how it exited, with the end of its log."""
        tail = self.log.read_text(errors="replace").splitlines()[-15:]
        heading = f"The server on {self.node.name} ({self.url}) exited with status {self.step.process.returncode}."
        return "\n  ".join([f"{heading} The end of {self.log}:", *tail])


class SlurmJob:
    """Runs a config inside an allocation: it starts and watches the job steps, and requeues the job when due."""

    def __init__(self, config_file: Path, borrowed: bool) -> None:
        """A `borrowed` allocation is one that Tandem did not submit, so Slurm gives no warning of its end."""
        self.config_file = config_file
        self.borrowed = borrowed
        self.config = load_config(config_file)
        self.id = os.environ["SLURM_JOB_ID"]
        self.token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe()
        self.servers: list[ServerStep] = []
        self.trainer: JobStep | None = None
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
        assert self.config.slurm is not None
        training = self.config.slurm.trainer_nodes
        generating = self.config.slurm.generator_nodes
        names = ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        if len(names) < training + generating:
            raise InputError(
                f"slurm: {training} + {generating} nodes are needed, and job {self.id} has {len(names)}. Lower "
                "slurm.trainer_nodes or slurm.generator_nodes, or run this outside the allocation to submit a job."
            )
        nodes = survey(names[: training + generating], ports=max(64, self.config.generator.parallel.replicas))
        trainer_nodes = nodes[:training]
        plan = place_job(self.config, min((node.hardware for node in trainer_nodes), key=lambda has: len(has.gpus)))
        for node in nodes[training:]:
            for index, assignment in enumerate(place_job(plan.config, node.hardware).servers):
                self.servers.append(ServerStep(self.config_file, node, index, assignment, self.token))
                _say(f"server on {node.name} at {self.servers[-1].url}, logging to {self.servers[-1].log}")
        _say(f"trainer on {', '.join(node.name for node in trainer_nodes)}, ranks on each: {plan.ranks}")
        self.trainer = self._start_trainer(plan, trainer_nodes, flags)
        return self._watch(self.trainer)

    def _start_trainer(self, plan: JobPlacement, nodes: list[Node], flags: list[str]) -> JobStep:
        variables = {
            "WORLD_SIZE": str(plan.ranks * len(nodes)),
            "LOCAL_WORLD_SIZE": str(plan.ranks),
            "MASTER_ADDR": nodes[0].address,
            "MASTER_PORT": str(nodes[0].ports[0]),
            JOB_URLS: " ".join(server.url for server in self.servers),
        }
        variables |= {TOKEN_VARIABLE: self.token} if self.servers else {}
        replicas = ["--trainer.parallel.replicas", str(plan.config.trainer.parallel.replicas)]
        return JobStep(
            "trainer",
            [node.name for node in nodes],
            [*AS_A_RANK, sys.executable, "-m", "tandem", "train", str(self.config_file), *replicas, *flags],
            tasks_per_node=plan.ranks,
            variables=variables,
            options=["--wait=30"],  # for ranks that are still waiting to meet one that has died
        )

    def _watch(self, trainer: JobStep) -> int:
        """The run goes on without a server that dies, unless that was the last one or had never been ready."""
        alive = list(self.servers)
        starting = list(self.servers)
        asked = False
        lacks_servers = False
        while trainer.is_running:
            time.sleep(POLL_SECONDS)
            starting = [server for server in starting if not server.is_healthy()]
            for server in [server for server in alive if not server.step.is_running]:
                alive.remove(server)
                lacks_servers |= server in starting or not alive
                if not self._must_stop() and not self._is_preempted():
                    _say(server.exit_report())
            if not asked and (self._must_stop() or lacks_servers):
                asked = trainer.tell(signal.SIGTERM)
        return trainer.process.returncode

    def _take_down(self) -> None:
        steps = [step for step in (self.trainer, *(server.step for server in self.servers)) if step and step.is_running]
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
