"""One call of `GRPOTrainer.train`: what is done whenever the flow asks for a log, an evaluation or a checkpoint."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.errors import InputError
from tandem.run.checkpoints import read_checkpoint
from tandem.trl.checkpoints import RESUME, TRAINER_STATE, OutputDir
from tandem.types import Group, Metrics

if TYPE_CHECKING:
    from tandem.run.session import RunControls

logger = logging.getLogger(__name__)


class Training:
    """Carries out the flow's actions on a running session. It works on the private parts of its `GRPOTrainer`."""

    def __init__(self, trainer: Any, folder: OutputDir, run: "RunControls") -> None:
        self.trainer = trainer
        self.folder = folder
        self.run = run
        self._settings = trainer._settings()

    def begin(self) -> None:
        """Take over the history of the checkpoint that is resumed, and open wandb."""
        self.trainer._events.restore(self.folder.saved_state)
        if self.trainer._wandb:
            self.trainer._wandb.open(self.trainer.args, self.folder)

    def log(self, logs: Metrics) -> None:
        """Add an entry to the log."""
        logs |= self.trainer._take_metrics("train")
        self.trainer.log(logs)

    def evaluate(self) -> Metrics:
        """Evaluate the present weights, and log the result."""
        trainer = self.trainer
        if trainer.eval_dataset is None:
            raise InputError("eval_dataset: is required, because a callback asked for an evaluation.")
        return dict(trainer._log_evaluation(self.run.evaluate(), trainer.eval_dataset, "eval"))

    def after_batch(self, metrics: Metrics, groups: list[Group]) -> None:
        """Pass the batch to wandb, and refuse a change of settings that would have no effect."""
        trainer = self.trainer
        if trainer._wandb:
            trainer._wandb.record_step(trainer.state.global_step, metrics, groups)
        for name, value in trainer._settings().items():
            if value != self._settings[name]:
                raise InputError(
                    f"trainer.{name}: it cannot change during train(). Stop the run, change it, and go on with "
                    "resume_from_checkpoint=True. A reward can also follow trainer_state.global_step."
                )

    def save_checkpoint(self, step: int) -> None:
        """Write `checkpoint-N`, start its upload, and remove the old ones."""
        trainer = self.trainer
        args = trainer.args
        state = trainer.state
        path = self.folder.folder_of(state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)

        def write(folder: Path) -> None:
            trainer._write_model(folder)
            trainer._events.save_state(folder / TRAINER_STATE)

        trainer._hub.wait()
        self.run.save()
        can_resume = args.load_best_model_at_end or not args.save_only_model
        self.folder.write_checkpoint(state.global_step, write, step if can_resume else None)
        self.folder.remove_old_checkpoints(args.save_total_limit, path, state.best_model_checkpoint)
        if trainer._hub.uploads_checkpoints:
            trainer._events.fire("on_push_begin")
            trainer._hub.upload_checkpoint(path)

    def end(self) -> None:
        """Wait for the uploads, and load the best checkpoint if that is asked for."""
        trainer = self.trainer
        trainer._hub.wait()
        if not trainer.args.load_best_model_at_end:
            return
        best = trainer.state.best_model_checkpoint
        if best is None or not Path(best, RESUME).is_dir():
            logger.warning(
                "load_best_model_at_end: no checkpoint of a best evaluation is kept, so the last model stays."
            )
            return
        values, tensors = read_checkpoint(Path(best, RESUME))
        self.run.learner.load_state(tensors, values["global_step"])
