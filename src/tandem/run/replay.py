"""Repeats a run's updates from its stored samples, without generation or rewards, and checks them against the log."""

import datetime
import itertools
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.config.generator import GeneratorConfig
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.run.checkpoints import Checkpoint
from tandem.run.inputs import Supplied, prepare
from tandem.run.record import Phase
from tandem.run.rollouts import read_samples, samples_file
from tandem.run.start import loading_pytorch
from tandem.run.stored_run import StoredRun
from tandem.types import Group

if TYPE_CHECKING:
    from tandem.run.repeater import Repeater

logger = logging.getLogger(__name__)


def write_tensors(run: StoredRun, start: Checkpoint | None, step: int, folder: Path) -> int:
    """Write the tensors that a checkpoint of this step has, from those of `start`. Returns its count of updates."""
    with _repeated(run, start, step, step, scratch=folder.parent) as repeater:
        repeater.learner.save_state(folder)
        return repeater.state.global_step


def explain_step(run: StoredRun, step: int) -> list[tuple[Group, float]]:
    """Repeat a step. Returns its groups in order, each with the norm of its own gradient."""
    run.check_step(step, first=1)
    with run.checkpoint_up_to(step - 1) as start, _repeated(run, start, step - 1, step, scratch=None) as repeater:
        groups = read_samples(samples_file(run.path / "rollouts", step))
        return list(zip(groups, repeater.repeat(groups, measure_groups=True), strict=True))


@contextmanager
def _repeated(
    run: StoredRun, start: Checkpoint | None, last: int, ready_for: int, scratch: Path | None
) -> Iterator["Repeater"]:
    """Repeat the steps up to `last`, and give the repeater with the settings of the step `ready_for`."""
    done, updates, tensors = (start[0]["step"], start[0]["global_step"], start[1]) if start else (0, 0, None)
    steps = range(done + 1, ready_for + 1)
    _announce(run, steps)
    stretches = [(phase, list(own)) for phase, own in itertools.groupby(steps or [0], run.record.phase_of)]
    with tempfile.TemporaryDirectory(dir=scratch) as between:
        for number, (phase, own) in enumerate(stretches, start=1):
            with _open_repeater(run, phase) as repeater:
                repeater.go_on_from(tensors, done, updates)
                for step in range(done + 1, min(own[-1], last) + 1):
                    repeater.repeat(read_samples(samples_file(run.path / "rollouts", step)))
                if number == len(stretches):
                    yield repeater
                    return
                done, updates, tensors = own[-1], repeater.state.global_step, Path(between, str(number))
                repeater.learner.save_state(tensors)


def _announce(run: StoredRun, steps: range) -> None:
    """Refuse if a step has no record, before anything is loaded. Otherwise say how long it will take."""
    for step in steps:
        if step not in run.steps or not samples_file(run.path / "rollouts", step).is_file():
            lost = "samples in rollouts/ (see run.save_rollouts)" if step in run.steps else "line in metrics.jsonl"
            kept = ", ".join(map(str, run.checkpoints)) or "none"
            raise InputError(f"Step {step} cannot be repeated: it has no {lost}. The steps with a checkpoint: {kept}.")
    if steps:
        seconds = sum(run.steps[step].get(f"time/{part}") or 0 for step in steps for part in ("update", "reference"))
        which = f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
        logger.warning(f"Repeating {which}, which will take about {datetime.timedelta(seconds=round(seconds) or 1)}.")


@contextmanager
def _open_repeater(run: StoredRun, phase: Phase) -> Iterator["Repeater"]:
    """Start the trainer's ranks and nothing else, and load the starting model."""
    where = run.starting_model().model_dump(include={"name", "revision", "base_revision"})
    config = phase.config.with_model(**where)
    trainer_only = Config(model=config.model, trainer=config.trainer, generator=GeneratorConfig(placement="shared"))
    trainer_only.run = run.config.run.model_copy(update={"dir": str(run.path)})
    with prepare(trainer_only, Supplied(), needs=None) as (_, processes), loading_pytorch(processes):
        from tandem.run.repeater import Repeater

        yield Repeater(run, config, phase.max_steps)
