"""Follows Tandem's loop, and keeps TRL's time in it: a step there is one optimizer update."""

import time
from statistics import fmean
from typing import Protocol

from tandem.monitor.callback import Callback
from tandem.rollout.metrics import average
from tandem.trl.batches import batching
from tandem.trl.events import Events
from tandem.types import Group, Metrics, TrainerState

LATEST = ("grad_norm", "learning_rate", "num_tokens")  # TRL logs the mean of all the others


class Actions(Protocol):
    """What the flow has the trainer do."""

    def begin(self) -> None:
        """Prepare the state, before the callbacks see it."""

    def log(self, logs: Metrics) -> None:
        """Add an entry to the log."""

    def evaluate(self) -> Metrics:
        """Evaluate the present weights, and log the result."""

    def after_batch(self, metrics: Metrics, groups: list[Group]) -> None:
        """Take note of a batch whose updates are made."""

    def save_checkpoint(self, step: int) -> None:
        """Write a `checkpoint-N`, after this step of Tandem's."""

    def end(self) -> None:
        """Finish the uploads, and load the best model if that is asked for."""


class Flow(Callback):
    """Turns the events of Tandem's loop into those of `transformers`, with TRL's logs, evaluations and checkpoints."""

    def __init__(self, events: Events, rows: int, actions: Actions) -> None:
        self.batch = batching(events.args)
        self.events = events
        self.actions = actions
        self.per_epoch = self.batch.updates_per_epoch(rows)
        self.unlogged: list[Metrics] = []
        self.losses: list[float] = []
        self.summary: Metrics = {}
        self._updates_on_batch = 0
        self._evaluation_is_due = False
        self._checkpoint_is_due = False

    def on_start(self, state: TrainerState) -> None:
        events = self.events
        self._started = time.perf_counter()
        state.should_stop = False  # a run that a callback stopped goes on when it is resumed
        events.reset()
        self.actions.begin()
        events.state.max_steps = state.max_steps
        events.state.num_train_epochs = -(-state.max_steps // self.per_epoch)
        events.state.train_batch_size = events.args.per_device_train_batch_size
        events.state.compute_steps(events.args, state.max_steps)
        self._copy_counters(state)
        events.fire("on_train_begin")
        if events.args.eval_on_start:
            self.actions.evaluate()
        self._begin_update(state, new_epoch=True)

    def on_update(self, state: TrainerState, metrics: Metrics) -> None:
        self.losses.append(metrics["loss"])
        self.unlogged.append(metrics | {"num_tokens": state.num_input_tokens_seen})
        self._updates_on_batch += 1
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
        self.actions.after_batch(metrics, groups)
        if self._waiting:
            self.unlogged[-1]["step_time"] = metrics["step_time"] / self.batch.updates
            self._end_update(state, batch_is_done=True)
        else:  # a callback stopped the run after an evaluation within the batch
            self._act(state, batch_is_done=True)

    def on_end(self, state: TrainerState) -> None:
        self.actions.end()
        seconds = time.perf_counter() - self._started
        updates_per_second = len(self.losses) / seconds
        self.summary = {
            "train_runtime": seconds,
            "train_samples_per_second": updates_per_second * self.batch.completions / self.batch.updates_per_pass,
            "train_steps_per_second": updates_per_second,
            "total_flos": 0.0,  # as in TRL
            "train_loss": fmean(self.losses or [0.0]),
            "epoch": self.events.state.epoch,
        }
        self.actions.log(self.summary)
        self.events.fire("on_train_end")

    def _copy_counters(self, state: TrainerState) -> None:
        self.events.state.global_step = state.global_step
        self.events.state.epoch = state.global_step / self.per_epoch
        self.events.state.num_input_tokens_seen = state.num_input_tokens_seen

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
        if events.control.should_log and self.unlogged:
            self.actions.log(average(self.unlogged) | {name: self.unlogged[-1][name] for name in LATEST})
            self.unlogged = []
        saves_best = events.args.save_strategy == "best"
        self._evaluation_is_due |= events.control.should_evaluate
        if self._evaluation_is_due and (batch_is_done or not (saves_best or events.args.load_best_model_at_end)):
            self._evaluation_is_due = False
            is_best = events.track_best(self.actions.evaluate())
            self._checkpoint_is_due |= is_best and (saves_best or events.args.load_best_model_at_end)
        self._share_stop(state)
        self._checkpoint_is_due |= events.control.should_save
        if self._checkpoint_is_due and batch_is_done:
            self._checkpoint_is_due = False
            self.actions.save_checkpoint(state.step)
            events.fire("on_save")
            self._share_stop(state)

    def _share_stop(self, state: TrainerState) -> None:
        state.should_stop |= self.events.control.should_training_stop
