"""Seconds from `tandem train` to the start of its first step: the quickstart, without its evaluation."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import machine

RECIPE = Path(__file__).parent.parent / "recipes" / "quickstart.toml"
ONE_SMALL_STEP = ["--run.steps=1", "--rollout.max_new_tokens=1", "--run.keep_checkpoints=0", "--data.eval=none"]


def seconds() -> float:
    """Until the step's line appears, less the time that the step took."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tandem", "train", str(RECIPE), f"--run.dir={folder}", *ONE_SMALL_STEP]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            lines = {line: time.perf_counter() - started for line in process.stdout or ()}
        if process.returncode:
            sys.exit("".join(lines))
        step = json.loads((Path(folder) / "metrics.jsonl").read_text())
    return next(moment for line, moment in lines.items() if line.startswith("step 1/1")) - step["step_time"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="timed starts, after one that warms the caches")
    print(machine())
    _, *times = (seconds() for _ in range(1 + parser.parse_args().repeats))
    print(f"To the first step: {median(times):.1f} s (from {min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
