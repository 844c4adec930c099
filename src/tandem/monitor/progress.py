"""A line for each step, a live bar with the time left where there is a terminal, and the outcome."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich import progress

from tandem.config.schema import Config
from tandem.monitor.callback import Callback
from tandem.monitor.terminal import console, excerpt, labelled, number, printable, question
from tandem.rollout import Group, Metrics, TrainerState

EXAMPLES = 3


class Progress(Callback):
    def __init__(self, config: Config) -> None:
        self.config, self.console = config, console()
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
        self.evaluations: list[tuple[Metrics, list[Group]]] = []  # the first and the latest

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()

    def on_start(self, state: TrainerState) -> None:
        rollout, self.started = self.config.rollout, time.monotonic()
        self.bar.update(self.task, total=state.total_steps)
        self.console.print(
            f"Training {printable(self.config.model.name)} for {state.total_steps} steps of "
            f"{rollout.prompts_per_step} prompts x {rollout.group_size} samples.\n"
            "Watch the reward. A loss near 0 is normal: the advantages of a group sum to 0."
        )

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        seconds = (time.monotonic() - self.started) / state.step * (state.total_steps - state.step)
        left = f"{timedelta(seconds=round(seconds))} left"
        self.bar.update(self.task, completed=state.step, description=left)
        parts = [
            f"step {state.step:>{len(str(state.total_steps))}}/{state.total_steps}",
            f"reward {number(metrics['reward'])}",
            f"length {metrics['completions/mean_length']:5.1f}",
            f"grad {metrics['grad_norm']:6.2f}",
            *([f"kl {metrics['kl']:.4f}"] if "kl" in metrics else []),
            f"gap {metrics['logprob_gap/max']:.1g}",
            f"{metrics['step_time']:.1f} s",
            *([] if self.console.is_terminal else [left]),
        ]
        self.console.print("  ".join(parts))

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self.evaluations[1:] = [(metrics, groups[:EXAMPLES])]
        if state.step == 0:
            self.started = time.monotonic()
        summary = f"reward {number(metrics['eval/reward'])}  length {metrics['eval/completions/mean_length']:.1f}"
        self.console.print(labelled(f"eval at step {state.step}  ", summary))

    def show_outcome(self, model_dir: Path) -> None:
        if len(self.evaluations) == 2:
            (first, earlier), (last, later) = self.evaluations
            for before, after in zip(earlier, later, strict=True):
                self.console.print(f"\n{excerpt(question(before.prompt))}")
                for label, sample in (("  before ", before.samples[0]), ("  after  ", after.samples[0])):
                    self.console.print(labelled(label, f"[{number(sample.reward, '.2f')}] {excerpt(sample.text)}"))
            change = f"{number(first['eval/reward'])} -> {number(last['eval/reward'])}"
            self.console.print(labelled("\nHeld-out reward: ", change))
        self.console.print(labelled("The model is in ", printable(str(model_dir))))
