"""A line for each step, a live bar with the time left where there is a terminal, and the outcome."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich import progress

from tandem.config.schema import Config
from tandem.monitor.callback import Callback
from tandem.monitor.reading import gap_of, read_metrics
from tandem.system.terminal import console, excerpt, labelled, number, printable, question
from tandem.types import Group, Metrics, TrainerState

EXAMPLES = 3


class Progress(Callback):
    """Prints the run's progress. It is a context manager, so that the live bar is taken down on an error too."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.console = console()
        self.bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}"),
            console=self.console,
            transient=True,
            refresh_per_second=2,  # drawing takes the interpreter from the generator
        )
        self.task = self.bar.add_task("")
        self.examples: dict[str, list[Group]] = {}  # held-out groups, "before" and "after" training

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()

    def on_start(self, state: TrainerState) -> None:
        rollout = self.config.rollout
        self.first_step = state.step
        self.started = time.monotonic()
        self.bar.update(self.task, total=state.total_steps, completed=state.step)
        if self.console.is_terminal:  # not earlier, when a tracker may be asking for a login
            self.bar.start()
        resumed = f", of which {state.step} are done" if state.step else ""
        self.console.print(
            f"Training {printable(self.config.model.name)} for {state.total_steps} steps of "
            f"{rollout.prompts_per_step} prompts x {rollout.group_size} samples{resumed}.\n"
            "Watch the reward. A loss near 0 is normal: the advantages of a group sum to 0."
        )

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        pace = (time.monotonic() - self.started) / (state.step - self.first_step)
        left = f"{timedelta(seconds=round(pace * (state.total_steps - state.step)))} left"
        self.bar.update(self.task, completed=state.step, description=left)
        gap = gap_of(metrics)
        parts = [
            f"step {state.step:>{len(str(state.total_steps))}}/{state.total_steps}",
            f"reward {number(metrics['reward'])}",
            f"length {metrics['completions/mean_length']:5.1f}",
            f"grad {number(metrics['grad_norm'], '6.2f')}",
            *([f"kl {number(metrics['kl'], '.4f')}"] if "kl" in metrics else []),
            *([] if gap is None else [f"gap {gap:.1g}"]),
            f"{metrics['step_time']:.1f} s",
            *([] if self.console.is_terminal else [left]),
        ]
        self.console.print("  ".join(parts))

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self.examples["after" if state.step else "before"] = groups[:EXAMPLES]
        if state.step == self.first_step:
            self.started = time.monotonic()
        sources = filter(None, dict.fromkeys(group.prompt.source_name for group in groups))
        parts = [
            f"reward {number(metrics['eval/reward'])}",
            *(f"{name[5:]} {number(value)}" for name, value in metrics.items() if name.startswith("eval/pass@")),
            *(f"{printable(name)} {number(metrics[f'eval/{name}/reward'])}" for name in sources),
            f"length {metrics['eval/completions/mean_length']:.1f}",
        ]
        self.console.print(labelled(f"eval at step {state.step}  ", "  ".join(parts)))

    def show_outcome(self, model_dir: Path) -> None:
        """Print some answers from before and after training, the held-out reward, and where the results are.

        A resumed run has no answers from before training, but its folder has their reward.
        """
        for groups in zip(*self.examples.values(), strict=True):
            self.console.print(f"\n{excerpt(question(groups[0].prompt))}")
            for when, sample in zip(self.examples, (group.samples[0] for group in groups), strict=True):
                self.console.print(labelled(f"  {when:<7}", f"[{number(sample.reward, '.2f')}] {excerpt(sample.text)}"))
        rewards = [line["eval/reward"] for line in read_metrics(model_dir.parent) if "eval/reward" in line]
        if len(rewards) > 1:
            self.console.print(labelled("\nHeld-out reward: ", f"{number(rewards[0])} -> {number(rewards[-1])}"))
        self.console.print(labelled("The model is in ", printable(str(model_dir))))
        if (report := model_dir.with_name("report.html")).exists():
            self.console.print(labelled("Curves and samples are in ", printable(str(report))))
