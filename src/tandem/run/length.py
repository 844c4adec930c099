"""Chooses the checkpoint for a run whose length has changed, so that it ends as a fresh run of that length would."""

from tandem.errors import InputError
from tandem.run.checkpoints import Checkpoint
from tandem.run.folder import RunFolder
from tandem.types import TrainerState


def checkpoint_for_length(newest: Checkpoint, folder: RunFolder, state: TrainerState) -> Checkpoint:
    """Return the newest checkpoint that a run of `state`'s length passes through. Raises InputError if none is kept."""
    values, _ = newest
    step = values["step"]
    updates = values["global_step"]
    if updates > state.max_steps:
        raise InputError(
            f"run: the run in {folder.path} is saved at step {step}, after {updates} updates, so it cannot end after "
            f"{state.max_steps}. Ask for at least that length, or pass --restart."
        )
    if updates == state.max_steps or not values["cut_short"]:
        return newest
    if before := folder.checkpoints.newest(before=step):
        return checkpoint_for_length(before, folder, state)
    if folder.accept_changes:
        return newest
    raise InputError(
        f"run.updates: the run in {folder.path} ended in the middle of step {step}, and has no checkpoint from before "
        "it. So it cannot give the weights of a longer run. Pass --accept-changes to go on without that step's other "
        "updates, or --restart."
    )
