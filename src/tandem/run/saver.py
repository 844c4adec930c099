"""Saves and restores everything that the next step depends on.

No random state is among it: each sample's randomness is keyed, and the data's order follows from its position.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tandem.errors import Diverged, NotFinite, OutOfMemory, TandemError
from tandem.rollout.pipeline import Pipeline
from tandem.run.background import start_in_background
from tandem.run.checkpoints import Checkpoint
from tandem.run.divergence import DivergenceCheck
from tandem.run.folder import RunFolder
from tandem.run.stored_batches import load_batch, store_batch
from tandem.system import status
from tandem.system.digest import to_json
from tandem.system.interrupts import Interrupted, deferred
from tandem.system.memory import spare_bytes
from tandem.system.storage import CannotWrite
from tandem.trainer.learner import Learner
from tandem.types import Batch, TrainerState

logger = logging.getLogger(__name__)

COUNTERS = ("step", "global_step", "epoch", "num_input_tokens_seen")
MEMORY_SHARE = 0.5  # of the spare host memory, which the copy for a background write may take
GRACE = 0.5  # seconds to wait for a background write, so that a quick one is on the disk before the next step


def restore(
    checkpoint: Checkpoint, folder: RunFolder, state: TrainerState, learner: Learner, check: DivergenceCheck
) -> tuple[int, list[Batch]]:
    """Load a checkpoint into the state and the learner. Returns the data's position, and the batches sampled ahead."""
    values, tensors = checkpoint
    learner.load_state(tensors, values["global_step"])
    check.require_sound(values["step"])
    record = folder.record
    for name in COUNTERS:
        setattr(state, name, values[name])
    state.should_stop = values["should_stop"] and not record.extended
    if values["sampled_under"] != record.revision:  # other settings sampled and scored them
        return values["position"], []
    return values["position"], list(map(load_batch, values["batches"]))


@dataclass
class Saver:
    """Writes the checkpoints of a run. The state that it starts from counts as saved."""

    state: TrainerState
    learner: Learner
    pipeline: Pipeline
    folder: RunFolder
    check: DivergenceCheck
    every: int  # steps between checkpoints
    updates_per_step: int

    def __post_init__(self) -> None:
        self.weights_are_ahead = False  # they have changed, and their step is not yet on record
        self.saved_step = self.state.step
        self._saved_stop = self.state.should_stop
        self._cut_short = False  # the run's length ended the last step before all its updates were made
        self._writing: Future[None] | None = None
        self._is_abandoned = False

    def finish_step(self, updates: int) -> None:
        """Allow checkpoints again, once a step of so many updates is on record."""
        self.weights_are_ahead = False
        self._cut_short = updates < self.updates_per_step and not self.state.should_stop

    def save_if_due(self) -> None:
        """Between two steps: save on schedule, and at the end."""
        state = self.state
        # If the length cuts the next step short, a run that is made longer must take that step again.
        no_whole_step_is_left = state.max_steps - state.global_step < self.updates_per_step
        self.collect(within=0)
        if state.finished or no_whole_step_is_left or state.step % self.every == 0:
            self.save(in_background=not state.finished)

    def save(self, failure: Exception | None = None, *, in_background: bool = False, asked: bool = False) -> None:
        """Write a checkpoint, unless this state has one or the weights have diverged. `failure` is ending the run.

        `in_background` lets the run go on meanwhile, where the state can be copied. One is written at a time.
        One that a callback has `asked` for is written even if the run keeps none of its own.
        """
        assert not self.weights_are_ahead
        self.collect(within=None)
        state = self.state
        is_saved = (state.step, state.should_stop) == (self.saved_step, self._saved_stop)
        if is_saved or not state.step or not (self.folder.checkpoints.keep or asked):
            return
        with deferred():
            self.check.require_sound(state.step, run_model=failure is None)  # after a failure it may not run
            values = {
                **{name: getattr(state, name) for name in COUNTERS},
                "should_stop": state.should_stop,
                "cut_short": self._cut_short,
                "position": self.pipeline.position,
                "batches": list(map(store_batch, list(self.pipeline.ready))),
                "sampled_under": self.folder.record.revision,
            }
            self.folder.flush()
            write = partial(self._write, copy.copy(state), to_json(values), failure)
            if in_background and (write_copy := self.learner.snapshot_state(MEMORY_SHARE * spare_bytes())):
                self._writing = start_in_background(partial(write, write_copy))
                self.collect(within=GRACE)
            else:
                write(self.learner.save_state)
        self.folder.write_report()

    def collect(self, within: float | None) -> None:
        """Wait so many seconds for a background write, or with None until it ends. Raises its error if it failed."""
        with deferred():
            if (writing := self._writing) and wait([writing], within).done:
                self._writing = None
                writing.result()

    @status.doing("saving a checkpoint")
    def _write(
        self, state: TrainerState, values: str, failure: Exception | None, write_tensors: Callable[[Path], None]
    ) -> None:
        def write_unless_abandoned(folder: Path) -> None:
            write_tensors(folder)
            if self._is_abandoned:
                raise TandemError("The run has ended, and another may own its folder.")

        self.folder.checkpoints.save(state.step, values, write_unless_abandoned)
        if not isinstance(failure, NotFinite):  # otherwise the earlier weights may be the last sound ones
            self.folder.checkpoints.remove_old()
        self.saved_step = state.step
        self._saved_stop = state.should_stop

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """If the block fails or is interrupted, save the last whole step where that is still possible."""
        try:
            yield
        except (Exception, Interrupted, SystemExit) as error:
            ranks_in_step = isinstance(error, TandemError | Interrupted) and not isinstance(error, OutOfMemory)
            can_save = ranks_in_step or self.learner.processes == 1
            try:
                self.collect(within=None)
                if can_save and not (self.weights_are_ahead or isinstance(error, Diverged | CannotWrite)):
                    self.save(error if isinstance(error, Exception) else None)
            except Exception as second:
                logger.warning(f"The run could not be saved: {second}")
            if self.saved_step:
                logger.warning(f"The run is saved at step {self.saved_step}. The same command continues it.")
            raise
        finally:
            self._is_abandoned = True  # a second Ctrl-C does not wait for a background write
