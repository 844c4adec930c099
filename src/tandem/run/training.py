"""Puts a loaded job through the loop, with everything that watches and saves it."""

from collections.abc import Callable, Sequence
from contextlib import closing

from tandem.monitor.callback import Callback, Callbacks
from tandem.monitor.progress import Progress
from tandem.monitor.trackers import trackers
from tandem.monitor.warnings import Warnings
from tandem.rollout.pipeline import Pipeline
from tandem.run import loop
from tandem.run.checkpoints import Checkpoint
from tandem.run.evaluation import Evaluator
from tandem.run.folder import RunFolder
from tandem.run.job import Job
from tandem.run.saver import Saver
from tandem.system import interrupts
from tandem.system.storage import write_folder
from tandem.types import Placement

# Makes a callback that takes over the choice of when to evaluate.
Conductor = Callable[[Evaluator, Pipeline], Callback]


def run(
    job: Job,
    placement: Placement,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    callbacks: Sequence[Callback],
    conductor: Conductor | None,
) -> None:
    learner, pipeline = job.learner, Pipeline(job)
    saver = Saver(job, pipeline, folder)
    learner.begin_training(job.state.max_steps)
    if checkpoint:
        saver.restore(checkpoint)
    history = folder.rewind(job.state.step)
    with (
        interrupts.caught(),
        closing(pipeline),
        job.generating(placement, folder.path),
        Progress(job.resolved_config()) as progress,
        trackers(job.config, folder.path, folder.record.id, job.state.step, history) as tracking,
        saver.saving_on_failure(),
    ):
        warnings = Warnings(job.is_exact, job.resolved_config().model.dtype, history)
        history.clear()  # that of a long run is large
        members = [folder, saver, progress, warnings, *tracking, *callbacks]
        evaluator = Evaluator(job, folder, Callbacks(members), scheduled=conductor is None)
        members += [conductor(evaluator, pipeline)] if conductor else []
        loop.train(job, pipeline, evaluator, saver, Callbacks(members))
        learner.release_memory()
        if learner.has_adapters:
            write_folder(folder.path / "adapter", learner.save_adapter)
        write_folder(folder.model_dir, learner.save_model)
        folder.finish(job.state.step)
    progress.show_outcome(folder.model_dir)
