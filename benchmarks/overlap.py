"""With one core for each side: a step at lag 1 against the slower side alone, and the time of a weight update."""

import argparse
import os
import tempfile
import time
from statistics import fmean, median
from typing import Any

from harness import MODEL, machine
from step_time import varied

import tandem

QUESTION = "A shop sells {} pens on Monday and {} on Tuesday, at 3 coins each. Explain at length how much it earns."


def settings(arguments: argparse.Namespace, folder: str, lag: int) -> dict[str, Any]:
    rollout = {"prompts_per_step": arguments.prompts, "group_size": 8, "max_new_tokens": arguments.new_tokens}
    return {
        "model": {"name": arguments.model, "dtype": "float32", "kernels": "exact"},
        "rollout": rollout | {"max_lag": lag},
        "generator": {"placement": "separate"},
        "run": {"dir": folder, "steps": 1 + arguments.steps, "threads": 1},
    }


def timed_steps(arguments: argparse.Namespace, lag: int) -> list[dict[str, Any]]:
    """After one that warms up. Under lag, the last step also generates a batch."""
    rows = [QUESTION.format(number, 2 * number + 5) for number in range(10, 110)]
    with tempfile.TemporaryDirectory() as folder:
        lines = tandem.train(settings(arguments, folder, lag), rewards=[varied], dataset=rows).metrics
    return lines[1:]


def update_seconds(arguments: argparse.Namespace, transport: str) -> list[float]:
    """All of `publish`, the probe included, after one that warms up."""
    from tandem.run.start import open_sampler

    with tempfile.TemporaryDirectory() as folder:
        config = tandem.load_config(settings(arguments, folder, lag=0), {"generator.weight_sync": transport})
        seconds = []
        with open_sampler(config, needs=None) as (_, sampler):
            for version in range(1, 6):
                started = time.perf_counter()
                sampler.generator.publish(version)
                seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=4, help="each has 8 samples")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2, help="timed steps at each lag; 0 times only the updates")
    parser.add_argument("--transports", nargs="*", default=["broadcast", "disk", "http"])
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the server too

    table = []
    if arguments.steps:
        in_turn, overlapped = timed_steps(arguments, lag=0), timed_steps(arguments, lag=1)
        generating, updating, whole = (
            fmean(line[name] for line in in_turn) for name in ("time/generate", "time/update", "step_time")
        )
        step = fmean(line["step_time"] for line in overlapped)
        table += [("Generation alone", f"{generating:.1f}"), ("The update alone", f"{updating:.1f}")]
        table += [("A step at lag 0", f"{whole:.1f}")]
        table += [("A step at lag 1", f"{step:.1f} ({step / max(generating, updating):.2f}x the slower side)")]
    for transport in arguments.transports:
        seconds = update_seconds(arguments, transport)
        table.append((f"New weights by `{transport}`", f"{median(seconds):.2f} (at most {max(seconds):.2f})"))
    print(f"{machine()}\n\n| Work | Seconds |\n|---|--:|")
    print("\n".join(f"| {name} | {value} |" for name, value in table))


if __name__ == "__main__":
    main()
