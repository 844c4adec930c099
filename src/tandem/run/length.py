"""Resumes a run whose length has changed so that it ends as a fresh run of that length would, or says why not."""

from tandem.errors import InputError
from tandem.run.checkpoints import Checkpoint
from tandem.run.folder import RunFolder
from tandem.run.record import Record
from tandem.types import TrainerState


def checkpoint_for_length(newest: Checkpoint, earlier: Record, folder: RunFolder, state: TrainerState) -> Checkpoint:
    """The checkpoint that a run of `state`'s length passes through. Raises InputError if none is kept."""
    values, _ = newest
    step = values["step"]
    updates = values["global_step"]
    if updates > state.max_steps:
        raise InputError(
            f"run: the run in {folder.path} is saved at step {step}, after {updates} updates, so it cannot end after "
            f"{state.max_steps}. Ask for at least that length, or pass --restart."
        )
    if updates == state.max_steps or not _was_cut_short(newest, earlier):
        return newest
    if before := folder.checkpoints.newest(before=step):
        return checkpoint_for_length(before, earlier, folder, state)
    if folder.accept_changes:
        return newest
    raise InputError(
        f"run.updates: the run in {folder.path} ended in the middle of step {step}, and has no checkpoint from before "
        "it. So it cannot give the weights of a longer run. Pass --accept-changes to go on without that step's other "
        "updates, or --restart."
    )


def _was_cut_short(checkpoint: Checkpoint, earlier: Record) -> bool:
    """Whether the run's length ended the checkpoint's step before all its updates were made."""
    values, _ = checkpoint
    if "cut_short" in values:
        return bool(values["cut_short"])
    # The first release did not record it. The counters tell, unless the updates of a step may have changed.
    whole = values["step"] * earlier.identity.config.algorithm.updates_per_step
    return not earlier.revision and not values["should_stop"] and values["global_step"] < whole
