"""Trains on the quickstart task with Tandem and with TRL, and plots held-out reward against steps and against time.

For each seed, both get the same prompts in the same order. Their snapshots are scored afterwards by the same
`tandem eval`, so evaluation is on neither clock.
"""

import argparse
import itertools
import random
import runpy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from harness import Measurement, Work, in_fresh_process, machine, read_rows, run_tandem, run_trl
from quickstart import RECIPE, held_out

Curve = list[tuple[int, float, float]]  # step, minutes of training, held-out reward


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """The quickstart's reward, for chat prompts: TRL applies the chat template to those alone."""
    reward = runpy.run_path(str(RECIPE.parent / "quickstart" / "reward.py"))["correct"]
    return reward([messages[-1]["content"] for messages in completions], answer)


def quickstart_work(steps: int, every: int) -> Work:
    import tandem

    config = tandem.load_config(RECIPE)
    rows = read_rows(Path(config.data.train))
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    sizes = config.rollout.prompts_per_step, config.rollout.group_size, config.rollout.max_new_tokens
    return Work(config.model.name, chats, correct, steps, *sizes, config.optimizer.lr, snapshot_every=every)


def learn(run: Callable[..., Measurement], work: Work, *options: Any) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        steps = in_fresh_process(run, replace(work, snapshots=Path(folder)), *options).steps
        minutes = [0.0, *itertools.accumulate(step.seconds / 60 for step in steps)]
        saved = range(work.snapshot_every, work.steps + 1, work.snapshot_every)
        return [(step, minutes[step], held_out("--model.name", f"{folder}/{step}")) for step in saved]


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    """A line for the mean over the seeds, in a band from the lowest to the highest."""
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, (axis, label) in enumerate(zip(axes, ("step", "minutes of training"), strict=True)):
        for name, seeds in curves.items():
            places, rewards = np.mean(seeds, axis=0)[:, column], np.array(seeds)[:, :, 2]
            axis.plot(places, rewards.mean(axis=0), marker="o", label=name)
            axis.fill_between(places, rewards.min(axis=0), rewards.max(axis=0), alpha=0.2)
        axis.set(xlabel=label, ylim=(0, 1))
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("held-out reward")
    axes[0].legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=RECIPE.parents[1] / "docs" / "learning-curve.png")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5, help="steps between evaluations")
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    arguments = parser.parse_args()
    print(machine(), end="\n\n")

    work, start = quickstart_work(arguments.steps, arguments.every), (0, 0.0, held_out())
    curves: dict[str, list[Curve]] = {"Tandem": [], "TRL": []}
    for seed in arguments.seeds:
        seeded = replace(work, seed=seed, rows=random.Random(seed).sample(work.rows, len(work.rows)))
        for name, run, *options in (("Tandem", run_tandem), ("TRL", run_trl, arguments.trl_micro_batch)):
            curves[name].append([start, *learn(run, seeded, *options)])
            for step, minutes, reward in curves[name][-1]:
                print(f"{name:<7} seed {seed}  step {step:>3}  {minutes:5.1f} min  reward {reward:.3f}", flush=True)
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
