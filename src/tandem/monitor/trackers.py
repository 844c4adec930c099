"""Sends the metrics to TensorBoard and to Weights & Biases. metrics.jsonl is the record, and they catch up from it."""

import importlib.util
import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.monitor.callback import Callback
from tandem.monitor.reading import numbers
from tandem.monitor.settings import read_settings
from tandem.types import Group, Metrics, TrainerState

logger = logging.getLogger(__name__)

Send = Callable[[int, dict[str, float]], None]  # a step and its values


def is_installed(package: str) -> bool:
    """Whether a package can be imported. It is looked for, not imported."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None  # a folder of logs with the package's name has no origin


def check_trackers_installed(config: Config) -> None:
    """Raise InputError if `run.report_to` names a library that is missing."""
    for name in config.run.report_to:
        if not is_installed(name):
            raise InputError(
                f"run.report_to: {name} is not installed. Install Tandem's [{name}] extra or run "
                f"`pip install {name}`, or take it out of the list."
            )


@contextmanager
def trackers(
    config: Config, run_dir: Path, run_id: str, first_step: int, history: list[Metrics]
) -> Iterator[list[Callback]]:
    """Open a callback for each service of `run.report_to`.

    `first_step` is the number of steps already done, and `history` their lines of metrics.jsonl.
    """
    with ExitStack() as stack:
        opened: list[Callback] = []
        for name in dict.fromkeys(config.run.report_to):
            service = _tensorboard(run_dir, first_step) if name == "tensorboard" else _wandb(run_dir, run_id)
            tracker = Tracker(name, *stack.enter_context(service))
            for line in history:
                tracker.record(line)
            opened.append(tracker)
        yield opened


class Tracker(Callback):
    """Sends metrics to one service. If that fails, it warns once and the run goes on."""

    def __init__(self, name: str, send: Send, next_step: int) -> None:
        """The service already has the steps before `next_step`."""
        self.name = name
        self.send = send
        self.next_step = next_step
        self.failed = False

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self.record(metrics)

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self.record(metrics)

    def record(self, line: Metrics) -> None:
        """Send one line of metrics.jsonl, unless the service has it already."""
        if self.failed or line["step"] < self.next_step:
            return
        try:
            self.send(line["step"], {name: value for name, value in numbers(line).items() if name != "step"})
        except Exception as error:  # no dashboard is worth a run
            self.failed = True
            logger.warning(f"run.report_to: {self.name} failed, and the run goes on without it: {error}")


@contextmanager
def _tensorboard(run_dir: Path, first_step: int) -> Iterator[tuple[Send, int]]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()  # a step that a checkpoint covers must outlive a kill

    folder = run_dir / "tensorboard"
    next_step = first_step if any(folder.glob("events.*")) else 0
    writer = SummaryWriter(str(folder), purge_step=next_step)  # TensorBoard forgets what it has read from there on
    try:
        yield send, next_step
    finally:
        with suppress(OSError):
            writer.close()


@contextmanager
def _wandb(run_dir: Path, run_id: str) -> Iterator[tuple[Send, int]]:
    import wandb

    # A row cannot be reopened, so it waits here for the step's evaluation. After an interruption that may be yet to
    # come, and the resumed run sends the row.
    waiting: dict[int, dict[str, float]] = {}

    def send(step: int, values: dict[str, float]) -> None:
        waiting.setdefault(step, {}).update(values)
        close_rows(before=step + ("eval/reward" in values))

    def close_rows(before: float) -> None:
        for step in [step for step in waiting if step < before]:
            run.log(waiting.pop(step), step=step, commit=True)

    earlier = list((run_dir / "wandb").glob(f"offline-run-*-{run_id}*"))
    try:
        run = _start_wandb(run_dir, run_id)
    except wandb.Error as error:
        raise InputError(
            f"run.report_to: wandb did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    exit_code = 1
    try:
        # An offline run cannot be continued. The new one is given the whole history, so only it is to be synced.
        for folder in earlier:
            (folder.parent / "superseded").mkdir(exist_ok=True)
            folder.rename(folder.parent / "superseded" / f"{time.time_ns()}-{folder.name}")
        yield send, run.step
        with suppress(wandb.Error):
            close_rows(before=math.inf)
        exit_code = 0
    finally:
        run.finish(exit_code)


def _start_wandb(run_dir: Path, run_id: str) -> Any:
    """Start or continue the run on the service. If it was deleted there, its id is lost, and a new run follows."""
    import wandb

    start = partial(
        wandb.init,
        project=os.environ.get("WANDB_PROJECT", "tandem"),
        name=os.environ.get("WANDB_NAME", run_dir.name),
        resume="allow",
        reinit="create_new",
        dir=run_dir,
        config=read_settings(run_dir),
        settings=wandb.Settings(x_disable_meta=True),  # the metadata has the command line, overrides and all
    )
    later_id = run_dir / "wandb" / "run-id"
    has_started_before = later_id.parent.exists()
    try:
        return start(id=later_id.read_text() if later_id.exists() else run_id)
    except wandb.errors.CommError as error:
        if not has_started_before:
            raise
        run = start(id=uuid.uuid4().hex)
        later_id.write_text(run.id)
        logger.warning(f"run.report_to: wandb did not continue its run, so a new one gets the whole history: {error}")
        return run
