"""Writes the batch script."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from tandem.config.cluster import SlurmConfig, minutes_of
from tandem.config.schema import Config
from tandem.errors import InputError

# Options of the user's, each with the option of Tandem's that it would conflict with.
DISPLACES = {"--cpus-per-task": "--exclusive", "--cpus-per-gpu": "--exclusive", "--mincpus": "--exclusive"}
DISPLACES |= {
    "--mem-per-cpu": "--mem",
    "--mem-per-gpu": "--mem",
    "--gres": "--gpus-per-node",
    "--no-requeue": "--requeue",
}


def job_folder(config: Config) -> Path:
    """The folder of the job's script, config and logs."""
    return Path(str(config.run.dir)) / "slurm"


def batch_script(config: Config, arguments: Sequence[str] = ()) -> str:
    """Write the script for sbatch. `arguments` go to the job's own command."""
    slurm = config.slurm
    folder = job_folder(config)
    assert slurm is not None
    if not str(folder).isprintable() or "\\" in str(folder):
        raise InputError(f"run.dir: Slurm cannot write its log under {config.run.dir!r}. Choose a plainer name.")
    command = [sys.executable, "-m", "tandem.launch.slurm.job", str(folder / "config.toml"), *arguments]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in _options(config, slurm, folder)),
        "",
        "set -e",
        "trap '' USR1  # the warning of the time limit, which only the last command can act on",
        *slurm.setup,
        "",
        "# Runs `tandem train` on each node with srun, and requeues the job near its time limit.",
        f'exec {shlex.join(command)} "$@"',
    ]
    return "\n".join(lines) + "\n"


def seconds_to_save(limit: str | None) -> int:
    """Return how many seconds before this time limit the job stops, in order to save."""
    minutes = minutes_of(limit) if limit else 0
    return int(min(600, max(30, minutes * 60 / 5))) if minutes else 300


def _options(config: Config, slurm: SlurmConfig, folder: Path) -> list[str]:
    values = {
        "--job-name": f"tandem-{folder.parent.name}",
        "--partition": slurm.partition,
        "--account": slurm.account,
        "--time": slurm.time,
        "--nodes": slurm.trainer_nodes + slurm.generator_nodes,
        "--gpus-per-node": config.cluster.gpus_per_node or None,
        "--exclusive": True,
        "--mem": 0,
        "--signal": f"B:USR1@{seconds_to_save(slurm.time)}",
        "--requeue": True,
        "--output": f"{str(folder).replace('%', '%%')}/%j.log",
        "--open-mode": "append",
    }
    theirs = [option.partition("=")[0] for option in slurm.options]
    replaced = {*theirs, *map(DISPLACES.get, theirs)}
    ours = {name: value for name, value in values.items() if value is not None and name not in replaced}
    return [*(name if value is True else f"{name}={value}" for name, value in ours.items()), *slurm.options]


def _directive(option: str) -> str:
    """Quote an option for an #SBATCH line. sbatch reads quotes as a shell does, but a backslash always escapes."""
    name, equals, value = option.partition("=")
    return name + equals + shlex.quote(value.replace("\\", "\\\\")) if equals else name
