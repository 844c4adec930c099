"""Runs a config as one Slurm job. `submission` hands in the `script`, which runs `job` on the first node."""

from tandem.launch.slurm.submission import should_submit, submit

__all__ = ["should_submit", "submit"]
