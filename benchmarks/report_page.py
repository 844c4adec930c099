"""Times the report of a long made-up run: writing it, writing it again at a checkpoint, and opening it in Chromium."""

import argparse
import json
import math
import random
import shutil
import tempfile
import time
from pathlib import Path

from harness import machine
from playwright.sync_api import sync_playwright

from tandem.monitor.report import write_report

CHECKPOINT_EVERY = 10
EVAL_EVERY = 100
GROUP_SIZE = 8
HELD_OUT_PROMPTS = 256
OTHER_METRICS = 30
NAMED = ("reward", "entropy", "kl", "grad_norm", "loss", "logprob_gap/max", "completions/mean_length", "step_time")
DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def write_rollouts(path: Path, samples: int, tokens: int, rng: random.Random, group_size: int = GROUP_SIZE) -> None:
    """Words with Zipf's frequencies, which compress about as well as prose."""
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 6))) for _ in range(5000)]
    with path.open("w") as file:
        for index in range(samples):
            ids = [int(len(words) ** rng.random()) - 1 for _ in range(tokens)]
            line = {
                "group": index // group_size,
                "prompt": f"question {index // group_size}",
                "completion_ids": ids,
                "logprobs": [math.log(1 - rng.random()) for _ in ids],
                "completion": " ".join(words[word] for word in ids),
                "reward": rng.random(),
                "advantage": rng.gauss(0, 1),
            }
            file.write(json.dumps(line) + "\n")


def add_steps(folder: Path, steps: range, rng: random.Random) -> None:
    """Every step links to one file of rollouts, and every evaluation to another, which the report cannot know."""
    names = [*NAMED, *(f"other/{index}" for index in range(OTHER_METRICS))]
    with (folder / "metrics.jsonl").open("a") as file:
        for step in steps:
            file.write(json.dumps({"step": step, **{name: rng.random() for name in names}}) + "\n")
            (folder / "rollouts" / f"step-{step:06d}.jsonl").symlink_to(folder / "samples.jsonl")
            if step % EVAL_EVERY == 0:
                file.write(json.dumps({"step": step, "eval/reward": rng.random()}) + "\n")
                (folder / "evals" / f"step-{step:06d}.jsonl").symlink_to(folder / "held-out.jsonl")


def timed(label: str, action) -> None:
    started = time.perf_counter()
    action()
    print(f"| {label} | {time.perf_counter() - started:.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    arguments, rng = parser.parse_args(), random.Random(0)

    print(machine(), "\n\n| | |\n|---|--:|")
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder, report = Path(name), Path(name) / "report.html"
        (folder / "rollouts").mkdir()
        (folder / "evals").mkdir()
        write_rollouts(folder / "held-out.jsonl", HELD_OUT_PROMPTS, arguments.tokens, rng, group_size=1)
        write_rollouts(folder / "samples.jsonl", arguments.samples, arguments.tokens, rng)
        steps = range(1, arguments.steps + 1)
        add_steps(folder, steps[:-CHECKPOINT_EVERY], rng)
        timed("Write it from nothing", lambda: write_report([folder], report))
        add_steps(folder, steps[-CHECKPOINT_EVERY:], rng)
        timed(f"Write it again {CHECKPOINT_EVERY} steps later", lambda: write_report([folder], report))

        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        ready = "main:not([aria-busy])"
        timed("Open it", lambda: (page.goto(report.as_uri()), page.wait_for_selector(ready), page.evaluate(DRAWN)))
        previous = "document.querySelector('#samples [name=previous]')"
        timed("Show another step", lambda: page.evaluate(f"{previous}.onclick().then(() => {DRAWN})"))
        timed("Zoom in", lambda: page.evaluate(f"document.querySelector('figure button + button').click(); {DRAWN}"))
        print(f"| Size | {report.stat().st_size / 1e6:.1f} MB |\n")
        print(*page.locator(".coverage").all_inner_texts(), sep="\n")


if __name__ == "__main__":
    main()
