"""Hands the job to Slurm, or runs it in the allocation that this process is in."""

import logging
import os
import subprocess
from contextlib import closing
from pathlib import Path

from tandem.config.files import dump_config
from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.launch.cluster.placement import place_job
from tandem.launch.hardware import described_node
from tandem.launch.launcher import Launcher
from tandem.launch.slurm.script import batch_script, job_folder
from tandem.system import interrupts
from tandem.system.child import Child
from tandem.system.storage import write_text

logger = logging.getLogger(__name__)

SECONDS_TO_SAVE = 3600  # after Ctrl-C, inside an allocation


def should_submit(config: Config) -> bool:
    """Whether to run this config as a Slurm job. It is not one if a launcher has started the ranks already."""
    return config.slurm is not None and Launcher.find() is None


def submit(config: Config, flags: list[str]) -> None:
    """Queue the job or, inside an allocation, run it to its end.

    `flags` are for `tandem train`. They apply until the run has begun, and so not again after a requeue.
    """
    folder = job_folder(config)
    allocation = os.environ.get("SLURM_JOB_ID")
    if not allocation:
        place_job(config, described_node(config.cluster))  # to refuse it now, rather than after hours in the queue
    script = folder / "job.sh"
    record = folder / "job-id"
    text = batch_script(config, [*flags, "--while-stamp", stamp_of(config)] if flags else [])
    earlier = record.read_text().strip() if record.exists() else None
    if earlier and earlier != allocation and _is_queued_or_running(earlier):
        raise InputError(f"run.dir: job {earlier} is queued or running for {folder.parent}. Wait, or scancel it.")
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / "config.toml", dump_config(config), private=True)
    is_requeued = allocation and earlier == allocation and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if not (is_requeued and flags and script.exists()):  # the user's own script repeats its flags; keep their stamp
        write_text(script, text, private=True)  # a setup line may hold a key
    if allocation:
        write_text(record, f"{allocation}\n")
        _run_here(script)
    else:
        job = run_command("sbatch", "--parsable", str(script)).strip().rpartition("\n")[2].partition(";")[0]
        write_text(record, f"{job}\n")
        logger.warning(f"Submitted job {job}. Its log is {folder / f'{job}.log'}, and `scancel {job}` stops it.")


def stamp_of(config: Config) -> str:
    """Return a stamp that changes whenever a run begins or resumes in the folder: the time of its config.toml."""
    file = Path(str(config.run.dir)) / "config.toml"
    return str(file.stat().st_mtime_ns) if file.exists() else "none"


def run_command(*command: str, required: bool = True) -> str:
    """Run one of Slurm's commands and return what it prints. Unless it is `required`, a failure is an empty answer."""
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


def _is_queued_or_running(job: str) -> bool:
    return bool(run_command("squeue", "--noheader", f"--jobs={job}", required=False).strip())


def _run_here(script: Path) -> None:
    with interrupts.caught(), closing(Child(["bash", str(script), "--borrowed"], SECONDS_TO_SAVE)) as job:
        status = job.wait()
    if status:
        raise (InputError if status == 2 else TandemError)("The run did not finish; the cause is above.")
