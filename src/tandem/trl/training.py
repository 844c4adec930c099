"""Carries out one call of `GRPOTrainer.train`. It follows Tandem's loop, but counts updates as steps, as TRL does."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tandem.errors import InputError, TandemError
from tandem.monitor.callback import Callback
from tandem.rollout.metrics import average
from tandem.run.checkpoints import read_checkpoint
from tandem.trl.batches import batching
from tandem.trl.checkpoints import RESUME, TRAINER_STATE, OutputDir
from tandem.trl.events import Events
from tandem.trl.hub import Hub
from tandem.trl.options import MIRRORED
from tandem.types import Group, Metrics, TrainerState

if TYPE_CHECKING:
    from tandem.run.session import RunControls

logger = logging.getLogger(__name__)

LATEST = ("grad_norm", "learning_rate", "num_tokens")  # TRL logs the mean of all the others


class Training(Callback):
    """Turns the events of Tandem's loop into those of `transformers`, with TRL's logs, evaluations and checkpoints."""

    def __init__(self, trainer: Any, folder: OutputDir, rows: int, run: "RunControls") -> None:
        self.trainer = trainer
        self.args = trainer.args
        self.events: Events = trainer.callback_handler
        self.hub: Hub = trainer._hub
        self.folder = folder
        self.run = run
        self.batch = batching(self.args)
        self.per_epoch = self.batch.updates_per_epoch(rows)
        self.summary: Metrics = {}
        self._settings = _settings_of(trainer)
        self._unlogged: list[Metrics] = []
        self._losses: list[float] = []
        self._step: int | None = None  # Tandem's last whole step; None while the weights are ahead of it
        self._updates_on_batch = 0
        self._waiting = False  # the last update ends only in `on_step`
        self._evaluation_is_due = False
        self._checkpoint_is_due = False

    def on_start(self, state: TrainerState) -> None:
        events = self.events
        self._started = time.perf_counter()
        state.should_stop = False  # a run that a callback stopped goes on when it is resumed
        events.reset()
        events.restore(self.folder.saved_state)
        events.state.max_steps = state.max_steps
        events.state.num_train_epochs = -(-state.max_steps // self.per_epoch)
        events.state.train_batch_size = self.args.per_device_train_batch_size
        events.state.compute_steps(self.args, state.max_steps)
        self._copy_counters(state)
        events.fire("on_train_begin")
        if self.args.eval_on_start:
            self.trainer.evaluate()
        self._begin_update(state, new_epoch=True)

    def on_update(self, state: TrainerState, metrics: Metrics) -> None:
        self._losses.append(metrics["loss"])
        self._unlogged.append(metrics | {"num_tokens": state.num_input_tokens_seen})
        self._updates_on_batch += 1
        self._step = None
        self.events.fire("on_optimizer_step")
        self._copy_counters(state)
        self.events.fire("on_step_end")
        self._share_stop(state)
        # The batch's last update waits for `on_step`, which knows the step's time and keeps evaluation out of it.
        self._waiting = state.finished or self._updates_on_batch == self.batch.updates
        if not self._waiting:
            self._end_update(state, batch_is_done=False)

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self._updates_on_batch = 0
        self._step = state.step
        for name, value in _settings_of(self.trainer).items():
            if value != self._settings[name]:
                raise InputError(
                    f"trainer.{name}: it cannot change during train(). Stop the run, change it, and go on with "
                    "resume_from_checkpoint=True. A reward can also follow trainer_state.global_step."
                )
        if self._waiting:
            self._unlogged[-1]["step_time"] = metrics["step_time"] / self.batch.updates
            self._end_update(state, batch_is_done=True)
        else:  # a callback stopped the run after an evaluation within the batch
            self._act(state, batch_is_done=True)

    def on_end(self, state: TrainerState) -> None:
        self.hub.wait()
        if self.args.load_best_model_at_end:
            self._load_best()
        seconds = time.perf_counter() - self._started
        updates_per_second = len(self._losses) / seconds
        self.summary = {
            "train_runtime": seconds,
            "train_samples_per_second": updates_per_second * self.batch.completions / self.batch.updates_per_pass,
            "train_steps_per_second": updates_per_second,
            "total_flos": 0.0,  # as in TRL
            "train_loss": fmean(self._losses or [0.0]),
            "epoch": self.events.state.epoch,
        } | self.trainer._take_metrics("train")
        self.trainer.log(self.summary)
        self.events.fire("on_train_end")

    def on_interruption(self) -> None:
        """Keep the log beside the checkpoint that the loop saved as it stopped, and say how to go on."""
        kept = self.folder.checkpoints.by_step()
        if self._step in kept:
            with suppress(TandemError):  # the disk may be full
                self.events.save_state(kept[self._step] / TRAINER_STATE)
        if kept:
            logger.warning("A script goes on from the last checkpoint with train(resume_from_checkpoint=True).")

    def _copy_counters(self, state: TrainerState) -> None:
        self.events.state.global_step = state.global_step
        self.events.state.epoch = state.global_step / self.per_epoch
        self.events.state.num_input_tokens_seen = state.num_input_tokens_seen

    def _share_stop(self, state: TrainerState) -> None:
        state.should_stop |= self.events.control.should_training_stop

    def _begin_update(self, state: TrainerState, new_epoch: bool) -> None:
        self._share_stop(state)
        if not state.finished:
            if new_epoch:
                self.events.fire("on_epoch_begin")
            self.events.fire("on_step_begin")

    def _end_update(self, state: TrainerState, batch_is_done: bool) -> None:
        self._act(state, batch_is_done)
        epoch_is_over = state.global_step % self.per_epoch == 0
        if state.finished or epoch_is_over:
            self.events.fire("on_epoch_end")
            self._act(state, batch_is_done)
        self._begin_update(state, epoch_is_over)

    def _act(self, state: TrainerState, batch_is_done: bool) -> None:
        """Do what the callbacks ask for. A checkpoint waits for the batch's end, and so does what chooses the best."""
        events = self.events
        if events.control.should_log and self._unlogged:
            latest = {name: self._unlogged[-1][name] for name in LATEST}
            self.trainer.log(average(self._unlogged) | latest | self.trainer._take_metrics("train"))
            self._unlogged = []
        saves_best = self.args.save_strategy == "best" or self.args.load_best_model_at_end
        self._evaluation_is_due |= events.control.should_evaluate
        if self._evaluation_is_due and (batch_is_done or not saves_best):
            self._evaluation_is_due = False
            self._checkpoint_is_due |= events.track_best(self.trainer.evaluate()) and saves_best
        self._share_stop(state)
        self._checkpoint_is_due |= events.control.should_save
        if self._checkpoint_is_due and batch_is_done:
            self._checkpoint_is_due = False
            self._save_checkpoint(state.step)
            events.fire("on_save")
            self._share_stop(state)

    def _save_checkpoint(self, step: int) -> None:
        """Write `checkpoint-N` after this step of Tandem's, start its upload, and remove the old ones."""
        state = self.events.state
        path = self.folder.folder_of(state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)

        def write(folder: Path) -> None:
            self.trainer._write_model(folder)
            self.events.save_state(folder / TRAINER_STATE)

        self.hub.wait()
        self.run.save()
        can_resume = self.args.load_best_model_at_end or not self.args.save_only_model
        self.folder.write_checkpoint(state.global_step, write, step if can_resume else None)
        self.folder.remove_old_checkpoints(self.args.save_total_limit, path, state.best_model_checkpoint)
        if self.hub.uploads_checkpoints:
            self.events.fire("on_push_begin")
            self.hub.upload_checkpoint(path)

    def _load_best(self) -> None:
        best = self.events.state.best_model_checkpoint
        if best is None or not Path(best, RESUME).is_dir():
            logger.warning("load_best_model_at_end: no best checkpoint is kept, so the last model stays.")
            return
        values, tensors = read_checkpoint(Path(best, RESUME))
        self.run.learner.load_state(tensors, values["global_step"])


def _settings_of(trainer: Any) -> dict[str, Any]:
    """Collect the trainer's settings that a callback might change, in the belief that the run would follow."""
    options = {name: getattr(trainer, name) for name in MIRRORED if not name.startswith("log_")}
    rewards = {"reward_funcs": list(trainer.reward_funcs), "reward_weights": list(map(float, trainer.reward_weights))}
    return options | rewards
