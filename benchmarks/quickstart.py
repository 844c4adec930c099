"""Runs the quickstart for several seeds, and shows how much of its gain is only brevity."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import machine, read_rows

RECIPE = Path(__file__).parents[1] / "recipes" / "quickstart.toml"
GENEROUS = ("--eval.max_new_tokens", "256")


def tandem(command: str, *overrides: str) -> str:
    arguments = [sys.executable, "-m", "tandem", command, str(RECIPE), *overrides]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def held_out(*overrides: str) -> float:
    return json.loads(tandem("eval", *overrides))["eval/reward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()

    print(machine(), end="\n\n")
    print("| Seed | Before | After | Largest gap | Whole command |\n|--:|--:|--:|--:|--:|")
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            tandem("train", "--run.seed", str(seed), "--run.dir", folder, "--model.dtype", arguments.dtype)
            minutes = (time.perf_counter() - started) / 60
            lines = read_rows(Path(folder) / "metrics.jsonl")
        before, after = (line["eval/reward"] for line in lines if "eval/reward" in line)
        gap = max(line["logprob_gap/max"] for line in lines if "loss" in line)
        print(f"| {seed} | {before:.3f} | {after:.3f} | {gap} | {minutes:.1f} min |", flush=True)
    generous = json.loads(tandem("eval", *GENEROUS))
    print(
        f"\nThe starting model with {GENEROUS[1]} new tokens: {generous['eval/reward']:.3f}, with a mean length of "
        f"{generous['eval/completions/mean_length']:.0f} and "
        f"{generous['eval/completions/clipped_ratio']:.0%} truncated."
    )


if __name__ == "__main__":
    main()
