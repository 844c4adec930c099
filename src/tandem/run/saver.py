"""Saves and restores everything that the next step depends on.

No random state is among it: each sample's randomness is keyed, and the data's order follows from its position.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tandem.errors import OutOfMemory, TandemError
from tandem.rollout.pipeline import Pipeline
from tandem.run.checkpoints import Checkpoint
from tandem.run.divergence import Diverged, DivergenceCheck
from tandem.run.folder import RunFolder
from tandem.system.interrupts import Interrupted, deferred
from tandem.system.storage import CannotWrite
from tandem.trainer.learner import Learner
from tandem.types import Batch, TrainerState, from_plain, to_plain

logger = logging.getLogger(__name__)

COUNTERS = ("step", "global_step", "epoch", "num_input_tokens_seen")


def restore(
    checkpoint: Checkpoint, folder: RunFolder, state: TrainerState, learner: Learner, check: DivergenceCheck
) -> tuple[int, list[Batch]]:
    """Load a checkpoint into the state and the learner. Returns the data's position, and the batches sampled ahead."""
    values, tensors = checkpoint
    learner.load_state(tensors, values["global_step"])
    try:
        check.require_sound(values["step"])
    except Diverged:  # the first release saved such weights
        aside = folder.checkpoints.set_aside(tensors.parent, "diverged")
        notice = f"The weights of step {values['step']} have diverged, so their checkpoint is now {aside}."
        if before := folder.checkpoints.newest():
            logger.warning(notice)
            return restore(before, folder, state, learner, check)
        raise Diverged(f"{notice} No other is kept: the same command starts again from step 1.") from None
    record = folder.record
    for name in COUNTERS:
        setattr(state, name, values[name])
    state.should_stop = values["should_stop"] and not record.extended
    if values["sampled_under"] != record.revision:  # other settings sampled and scored them
        return values["position"], []
    return values["position"], [Batch(**batch | {"groups": from_plain(batch["groups"])}) for batch in values["batches"]]


class Saver:
    """Writes the checkpoints of a run. The state that it starts from counts as saved."""

    def __init__(
        self, state: TrainerState, learner: Learner, pipeline: Pipeline, folder: RunFolder, check: DivergenceCheck
    ) -> None:
        self.state = state
        self.learner = learner
        self.pipeline = pipeline
        self.folder = folder
        self.check = check
        self.weights_are_ahead = False  # they have changed, and their step is not yet on record
        self.saved_step = state.step
        self._saved_stop = state.should_stop
        self._cut_short = False  # the run's length ended the last step before all its updates were made

    def finish_step(self, updates: int) -> None:
        """Allow checkpoints again, once a step of so many updates is on record."""
        self.weights_are_ahead = False
        self._cut_short = updates < self.folder.config.algorithm.updates_per_step and not self.state.should_stop

    def save(self, failure: Exception | None = None) -> None:
        """Write a checkpoint, unless this state has one or the weights have diverged. `failure` is ending the run."""
        assert not self.weights_are_ahead
        state = self.state
        is_saved = (state.step, state.should_stop) == (self.saved_step, self._saved_stop)
        if is_saved or not state.step or not self.folder.checkpoints.keep:
            return
        with deferred():
            self.check.require_sound(state.step, run_model=failure is None)  # after a failure it may not run
            values = {
                **{name: getattr(state, name) for name in COUNTERS},
                "should_stop": state.should_stop,
                "cut_short": self._cut_short,
                "position": self.pipeline.position,
                "batches": [vars(batch) | {"groups": to_plain(batch.groups)} for batch in list(self.pipeline.ready)],
                "sampled_under": self.folder.record.revision,
            }
            self.folder.flush()
            self.folder.checkpoints.save(state.step, values, self.learner.save_state)
            if "not finite" not in str(failure):  # otherwise the earlier weights may be the last sound ones
                self.folder.checkpoints.remove_old()
            self.saved_step = state.step
            self._saved_stop = state.should_stop
        self.folder.write_report()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """If the block fails or is interrupted, save the last whole step where that is still possible."""
        try:
            yield
        except (Exception, Interrupted, SystemExit) as error:
            ranks_in_step = isinstance(error, TandemError | Interrupted) and not isinstance(error, OutOfMemory)
            can_save = ranks_in_step or self.learner.config.trainer.parallel.processes == 1
            # By its words, because an error loses its type on the way from a server or another rank.
            has_diverged = "has diverged" in str(error)
            if can_save and not (self.weights_are_ahead or has_diverged or isinstance(error, CannotWrite)):
                try:
                    self.save(error if isinstance(error, Exception) else None)
                except Exception as second:
                    logger.warning(f"The run could not be saved: {second}")
            if self.saved_step:
                logger.warning(f"The run is saved at step {self.saved_step}. The same command continues it.")
            raise
