"""Times the steps of step_time.py with a commit's code and with the working tree's, side by side.

Both draw the same samples, which is checked by their number of tokens. They take turns, each in a fresh process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import machine
from step_time import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
FULL_TRAINING = [name for name, workload in WORKLOADS.items() if not (workload.lora_rank or workload.is_hybrid)]
# It runs in the benchmarks folder of either side, so each drives its own code through its own harness.
MEASURE = """
import json, pathlib, sys
from step_time import *
workload, steps = WORKLOADS[sys.argv[2]], int(sys.argv[3])
rows = WARM_UP + prompts(pathlib.Path(sys.argv[1]), workload.worked_examples, steps * PROMPTS)
result = run_tandem(Work(MODEL, rows, varied, 1 + steps, PROMPTS, GROUP_SIZE, workload.new_tokens, 1e-6))
print(json.dumps([mean(result), mean(result, "tokens_generated"), result.peak_gb]))
"""


def measure(root: Path, *arguments: object) -> list[float]:
    """Seconds a step, tokens generated, and peak GB."""
    command = [sys.executable, "-c", MEASURE, *map(str, arguments)]
    variables = os.environ | {"PYTHONPATH": str(root / "src")}
    return json.loads(subprocess.check_output(command, cwd=root / "benchmarks", env=variables).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or the folder that holds it")
    parser.add_argument("commit", nargs="?", default="8a08b22", help="default: %(default)s, the last release")
    parser.add_argument("--workloads", nargs="+", choices=FULL_TRAINING, default=FULL_TRAINING)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that warms up")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the commit's files and compiled kernels here")
    arguments = parser.parse_args()

    print(machine(), end="\n\n")
    print(f"| Work | s/step at {arguments.commit} | s/step now | Time | Peak GB at {arguments.commit} | Peak GB now |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        theirs = (arguments.keep or Path(temporary)).resolve()
        if not (theirs / "src").exists():
            theirs.mkdir(parents=True, exist_ok=True)
            archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", theirs], input=archive, check=True)
        for name in arguments.workloads:
            old, new = (measure(root, arguments.data.resolve(), name, arguments.steps) for root in (theirs, ROOT))
            assert old[1] == new[1], "the two drew different samples"
            cells = f"{old[0]:.1f} | {new[0]:.1f} | {new[0] / old[0]:.2f}x | {old[2]:.2f} | {new[2]:.2f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
