"""Saves and restores everything that the next step depends on.

No random state is among it: each sample's randomness is keyed, and the data's order follows from its position.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tandem.errors import OutOfMemory, TandemError
from tandem.monitor.callback import Callback
from tandem.rollout.pipeline import Pipeline
from tandem.run.checkpoints import Checkpoint
from tandem.run.folder import RunFolder
from tandem.run.job import Job
from tandem.system.interrupts import Interrupted, deferred
from tandem.system.storage import CannotWrite
from tandem.types import Batch, Group, Metrics, TrainerState, from_plain, to_plain

logger = logging.getLogger(__name__)

COUNTERS = ("step", "global_step", "epoch", "num_input_tokens_seen")


class Saver(Callback):
    """As a callback it comes straight after the run folder, whose record completes a step."""

    def __init__(self, job: Job, pipeline: Pipeline, folder: RunFolder) -> None:
        self.job, self.pipeline, self.folder = job, pipeline, folder
        self.mid_step = False  # the weights have changed, and the step is not yet on record
        self.saved_step, self._saved_stop = 0, False

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self.mid_step = False

    def save(self) -> None:
        state = self.job.state
        is_saved = (state.step, state.should_stop) == (self.saved_step, self._saved_stop)
        if is_saved or not state.step or not self.folder.checkpoints.keep:
            return
        with deferred():
            values = {
                **{name: getattr(state, name) for name in COUNTERS},
                "should_stop": state.should_stop,
                "position": self.pipeline.position,
                "batches": [vars(batch) | {"groups": to_plain(batch.groups)} for batch in list(self.pipeline.ready)],
                "sampled_under": self.folder.record.revision,
            }
            self.folder.flush()
            self.folder.checkpoints.save(state.step, values, self.job.learner.save_state)
            self.saved_step, self._saved_stop = state.step, state.should_stop
        self.folder.write_report()

    def restore(self, checkpoint: Checkpoint) -> None:
        state = self.job.state
        values, tensors = checkpoint
        self.job.learner.load_state(tensors, values["global_step"])
        for name in COUNTERS:
            setattr(state, name, values[name])
        state.should_stop = self._saved_stop = values["should_stop"] and not self.folder.record.extended
        self.saved_step, self.pipeline.position = state.step, values["position"]
        if values["sampled_under"] == self.folder.record.revision:  # or other settings sampled and scored them
            batches = (batch | {"groups": from_plain(batch["groups"])} for batch in values["batches"])
            self.pipeline.ready.extend(Batch(**batch) for batch in batches)
        logger.warning(f"Continuing the run in {self.folder.path} after step {state.step}.")

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, Interrupted) as error:
            ranks_in_step = isinstance(error, TandemError | Interrupted) and not isinstance(error, OutOfMemory)
            can_save = ranks_in_step or self.job.config.trainer.parallel.processes == 1
            if can_save and not self.mid_step and not isinstance(error, CannotWrite):
                try:
                    self.save()
                except Exception as second:
                    logger.warning(f"The run could not be saved: {second}")
            if self.saved_step:
                logger.warning(f"The run is saved at step {self.saved_step}. The same command continues it.")
            raise
