"""Leads from checked inputs to a session. Nothing here imports PyTorch before the last check has passed."""

import datetime
import importlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.config.schema import Config
from tandem.monitor.callback import Callback
from tandem.monitor.trackers import check_trackers_installed
from tandem.run.folder import RunFolder
from tandem.run.identity import Identity
from tandem.run.inputs import Inputs, Needs, Processes, Supplied, prepare
from tandem.run.length import checkpoint_for_length
from tandem.run.record import Record
from tandem.system import status
from tandem.system.heavy_imports import heavy_imports
from tandem.system.lock import locked

if TYPE_CHECKING:
    from tandem.rollout.sampler import Sampler
    from tandem.run.session import EvaluationSchedule, Session

logger = logging.getLogger(__name__)


def start_or_resume(
    inputs: Inputs,
    processes: Processes,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    schedule: "EvaluationSchedule | None" = None,
) -> None:
    """Train in the run folder: from the start, or from the newest checkpoint of the run that is there."""
    identity = Identity.of(inputs)
    check_trackers_installed(inputs.config)
    with locked(folder.path):
        earlier = folder.earlier_run(identity)
        # A model that Python supplied gets the weights of a finished run too, so that run is opened all the same.
        if inputs.supplied.model is None and is_finished(folder, earlier, identity):
            return
        checkpoint = folder.checkpoint_of(earlier)
        if earlier is not None and not folder.accept_changes:
            inputs = replace(inputs, config=_as_first_resolved(inputs.config, earlier))
        with open_session(inputs, processes, earlier.started if earlier else None) as session:
            session.check_can_train(schedule)
            if checkpoint:
                checkpoint = checkpoint_for_length(checkpoint, folder, session.state)
            resolved = replace(identity, config=session.config)
            step = checkpoint[0]["step"] if checkpoint else 0
            folder.begin(resolved, earlier, inputs.supplied.names(), session.started, step)
            folder.begin_phase(step, session.state.max_steps)
            if earlier:
                folder.set_aside_unusable_best(session.state.total_steps)
            session.train(folder, checkpoint, callbacks, schedule)


def is_finished(folder: RunFolder, earlier: Record | None, identity: Identity) -> bool:
    """Whether the folder's run has done all that is asked. If so, the user is told."""
    if earlier is None or not earlier.is_finished(identity):
        return False
    folder.check_models(earlier)
    shorter = "It cannot be made shorter, so its model is still that step's. " * earlier.has_another_length(identity)
    logger.warning(
        f"{folder.path} holds a finished run, which ended at step {earlier.finished_step}. {shorter}"
        "Raise run.steps to go on with it, or pass --restart to train again."
    )
    return True


@contextmanager
def loading_pytorch(processes: Processes) -> Iterator[None]:
    """Start the ranks, import PyTorch, and set its threads for the length of the block."""
    processes.ranks.start()
    with status.doing("importing PyTorch and transformers"), heavy_imports():
        importlib.import_module("tandem.run.session")
        from tandem.system.threads import threads

    with threads(processes.placement.trainer.threads):
        yield


@contextmanager
def open_session(inputs: Inputs, processes: Processes, started: datetime.datetime | None = None) -> Iterator["Session"]:
    """Start the ranks and load the model."""
    with loading_pytorch(processes), ExitStack() as cleanup:
        from tandem.run.session import Session

        yield Session(inputs, processes.placement, cleanup, started)


@contextmanager
def open_sampler(
    config: Config, needs: Needs, supplied: Supplied | None = None
) -> Iterator[tuple["Session", "Sampler"]]:
    """A session that is ready to sample, for the commands that write no run folder."""
    with (
        prepare(config, supplied or Supplied(), needs) as (inputs, processes),
        tempfile.TemporaryDirectory() as folder,
        open_session(inputs, processes) as session,
        session.sampling(Path(folder)) as sampler,
    ):
        sampler.generator.publish(0)
        yield session, sampler


def _as_first_resolved(config: Config, earlier: Record) -> Config:
    """What `auto` came to at the run's first start still holds."""
    first = earlier.identity.config.model
    config = config.with_micro_batch_tokens(earlier.identity.config.trainer.token_budget)
    return config.with_model(dtype=first.dtype, kernels="stock" if first.kernels == "stock" else config.model.kernels)
