"""Prints a line for each step and the run's outcome. On a terminal, a live bar also shows what is happening."""

import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich import progress
from rich.table import Column
from rich.text import Text

from tandem.config.schema import Config
from tandem.monitor.callback import Callback
from tandem.monitor.examples import Answers, answers_of_groups, answers_of_lines, describe_changes
from tandem.monitor.reading import gap_of, lines_of, read_metrics, records, step_files
from tandem.monitor.status_lines import live_bar
from tandem.system import status
from tandem.system.terminal import console, labelled, number, printable
from tandem.types import Group, Metrics, TrainerState, samples_of


class Progress(Callback):
    """Prints the run's progress. It is a context manager, so that the live bar is taken down on an error too."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.console = console()
        self.bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}"),
            _StatusColumn(Column(no_wrap=True)),
            console=self.console,
            transient=True,
            refresh_per_second=2,  # drawing takes the interpreter from the generator
        )
        self.task = self.bar.add_task("")
        self.answers: dict[int, Answers] = {}  # of the evaluation before training and of the latest, by step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()
            live_bar.clear()

    def on_start(self, state: TrainerState) -> None:
        rollout = self.config.rollout
        self.first_step = state.step
        self.started = time.monotonic()
        self.bar.update(self.task, total=state.total_steps, completed=state.step)
        if self.console.is_terminal:  # not earlier, when a tracker may be asking for a login
            live_bar.set()
            self.bar.start()
        resumed = f", of which {state.step} are done" if state.step else ""
        watched = "the teacher's KL, which should fall" if self.config.teacher else "the reward"
        loss = "" if self.config.teacher else " A loss near 0 is normal: the advantages of a group sum to 0."
        self.console.print(
            f"Training {printable(self.config.model.name)} for {state.total_steps} steps of "
            f"{rollout.prompts_per_step} prompts x {rollout.group_size} samples{resumed}.\n"
            f"Watch {watched}.{loss}"
        )

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        pace = (time.monotonic() - self.started) / (state.step - self.first_step)
        left = f"{timedelta(seconds=round(pace * (state.total_steps - state.step)))} left"
        self.bar.update(self.task, completed=state.step, description=left)
        gap = gap_of(metrics)
        tokens = sum(sample.length for sample in samples_of(groups))
        generating = metrics.get("time/generate")
        parts = [
            f"step {state.step:>{len(str(state.total_steps))}}/{state.total_steps}",
            *_results(metrics, groups),
            f"length {metrics['completions/mean_length']:5.1f}",
            f"grad {number(metrics['grad_norm'], '6.2f')}",
            *([f"kl {number(metrics['kl'], '.4f')}"] if "kl" in metrics else []),
            *([] if gap is None else [f"gap {gap:.1g}"]),
            f"{metrics['step_time']:.1f} s",
            *([f"{tokens / generating:,.0f} tokens/s"] if tokens and generating else []),
            *([] if self.console.is_terminal else [left]),
        ]
        self.console.print("  ".join(parts))

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self.answers = {step: answers for step, answers in self.answers.items() if step == 0}
        self.answers[state.step] = answers_of_groups(groups)
        if state.step == self.first_step:
            self.started = time.monotonic()
        sources = filter(None, dict.fromkeys(group.prompt.source_name for group in groups))
        pass_rates = [name for name in metrics if name.startswith("eval/pass@")]
        parts = [
            *_results(metrics, groups, "eval/"),
            *(f"{name.removeprefix('eval/')} {number(metrics[name])}" for name in pass_rates),
            *(f"{printable(name)} {number(metrics[f'eval/{name}/reward'])}" for name in sources),
            f"length {metrics['eval/completions/mean_length']:.1f}",
        ]
        self.console.print(labelled(f"eval at step {state.step}  ", "  ".join(parts)))

    def show_outcome(self, model_dir: Path) -> None:
        """Print how the held-out answers and their reward changed, and where the results are."""
        run_dir = model_dir.parent
        evaluations = [line for line in read_metrics(run_dir) if "eval/reward" in line]
        if evaluations and (last := evaluations[-1]["step"]):
            for line in describe_changes(self._answers_at(0, run_dir), self._answers_at(last, run_dir)):
                self.console.print(line)
        if len(evaluations) > 1:
            first, final = evaluations[0], evaluations[-1]
            if any(line["eval/reward"] is not None for line in evaluations):
                self.console.print(labelled("Held-out reward: ", _reward_change(evaluations)))
            if "eval/teacher/kl" in final:
                change = " -> ".join(number(line.get("eval/teacher/kl")) for line in (first, final))
                self.console.print(labelled("Held-out KL to the teacher: ", change))
        self.console.print(labelled("The model is in ", printable(str(model_dir))))
        if (report := run_dir / "report.html").exists():
            self.console.print(labelled("Curves and samples are in ", printable(str(report))))

    def _answers_at(self, step: int, run_dir: Path) -> Answers:
        """Return the answers of the evaluation at a step. A resumed run reads the earlier ones from evals/."""
        if step in self.answers:
            return self.answers[step]
        name = step_files(run_dir / "evals").get(step)
        return answers_of_lines(records(lines_of(run_dir / "evals" / name))) if name else {}


class _StatusColumn(progress.ProgressColumn):
    """Shows what is happening at the moment when the bar is drawn."""

    def render(self, task: progress.Task) -> Text:
        return Text(printable(status.describe()))


def _results(metrics: Metrics, groups: list[Group], prefix: str = "") -> Iterator[str]:
    """Yield the reward, the KL to a teacher, and how many samples failed or were skipped."""
    reward, teacher = metrics[f"{prefix}reward"], metrics.get(f"{prefix}teacher/kl")
    if reward is not None or teacher is None:
        yield f"reward {number(reward)}"
    if teacher is not None:
        yield f"teacher kl {number(teacher)}"
    for word, field in {"failed": "failure", "skipped": "skipped"}.items():
        if count := sum(bool(getattr(sample, field)) for sample in samples_of(groups)):
            yield f"{word} {count}"


def _reward_change(evaluations: list[Metrics]) -> str:
    """Format the first, the last and the best reward, with enough decimals to tell them apart."""
    scored = (line for line in reversed(evaluations) if line["eval/reward"] is not None)
    best = max(scored, key=lambda line: line["eval/reward"], default=evaluations[-1])
    rewards = [line["eval/reward"] for line in (evaluations[0], evaluations[-1], best)]
    for decimals in range(3, 10):
        texts = [number(reward, f".{decimals}f") for reward in rewards]
        if len(set(texts)) == len({reward and round(reward, 9) for reward in rewards}):
            break
    aside = "" if best is evaluations[-1] else f" (the best was {texts[2]}, at step {best['step']})"
    return f"{texts[0]} -> {texts[1]}{aside}"
