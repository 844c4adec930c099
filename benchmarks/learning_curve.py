"""Trains on the quickstart task with Tandem and with TRL, and plots held-out reward against steps and against time.

Snapshots of both are scored afterwards by the same `tandem eval`, so evaluation is on neither clock.
"""

import argparse
import itertools
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from harness import Work, in_fresh_process, machine, read_rows, run_tandem, run_trl
from quickstart import RECIPE, held_out

import tandem

Curve = list[tuple[int, float, float]]  # step, minutes of training, held-out reward


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """The quickstart's reward, for chat prompts: TRL applies the chat template to those alone."""
    reward = runpy.run_path(str(RECIPE.parent / "quickstart" / "reward.py"))["correct"]
    return reward([messages[-1]["content"] for messages in completions], answer)


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, (axis, label) in enumerate(zip(axes, ("step", "minutes of training"), strict=True)):
        for name, curve in curves.items():
            axis.plot([point[column] for point in curve], [point[2] for point in curve], marker="o", label=name)
        axis.set(xlabel=label, ylim=(0, 1))
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("held-out reward")
    axes[0].legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=RECIPE.parents[1] / "docs" / "learning-curve.png")
    parser.add_argument("--steps", type=int, help="default: as many as the quickstart")
    parser.add_argument("--every", type=int, default=10, help="steps between evaluations")
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    arguments = parser.parse_args()

    config = tandem.load_config(RECIPE)
    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in read_rows(Path(config.data.train))
    ]
    rollout = config.rollout
    work = Work(
        config.model.name, rows, correct, arguments.steps or config.run.steps, rollout.prompts_per_step,
        rollout.group_size, rollout.max_new_tokens, config.optimizer.lr, shuffle=True, snapshot_every=arguments.every,
    )  # fmt: skip
    print(machine(), end="\n\n")
    start, curves = (0, 0.0, held_out()), {}
    for name, run, *options in (("Tandem", run_tandem), ("TRL", run_trl, arguments.trl_micro_batch)):
        with tempfile.TemporaryDirectory() as folder:
            steps = in_fresh_process(run, replace(work, snapshots=Path(folder)), *options).steps
            minutes = [0.0, *itertools.accumulate(step.seconds / 60 for step in steps)]
            saved = range(arguments.every, work.steps + 1, arguments.every)
            curves[name] = [
                start,
                *((step, minutes[step], held_out("--model.name", f"{folder}/{step}")) for step in saved),
            ]
        for step, minute, reward in curves[name]:
            print(f"{name:<7} step {step:>3}  {minute:5.1f} min  held-out reward {reward:.3f}", flush=True)
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
