"""Follows Tandem's loop, and keeps TRL's time in it: a step there is one optimizer update."""

import time
from collections.abc import Callable
from statistics import fmean

from tandem.monitor.callback import Callback
from tandem.rollout.metrics import average
from tandem.trl.batches import batching
from tandem.trl.events import Events
from tandem.types import Group, Metrics, TrainerState

LATEST = ("grad_norm", "learning_rate", "num_tokens")  # TRL logs the mean of all the others


class Flow(Callback):
    """Turns the events of Tandem's loop into those of `transformers` callbacks, with TRL's logs and evaluations."""

    def __init__(self, events: Events, rows: int, evaluate: Callable[[], Metrics]) -> None:
        batch = batching(events.args)
        self.events, self.evaluate = events, evaluate
        self.per_step, self.per_epoch = batch.updates, batch.updates_per_epoch(rows)
        self.unlogged: list[Metrics] = []
        self.losses: list[float] = []
        self.summary: Metrics = {}

    def on_start(self, state: TrainerState) -> None:
        events, self.started = self.events, time.perf_counter()
        events.reset()
        events.state.max_steps, events.state.global_step = state.max_steps, state.global_step
        events.state.epoch, self.resumed_at = state.global_step / self.per_epoch, state.global_step
        events.state.num_train_epochs = -(-state.max_steps // self.per_epoch)
        events.state.train_batch_size = events.args.per_device_train_batch_size
        events.state.compute_steps(events.args, state.max_steps)
        events.fire("on_train_begin")
        if events.args.eval_on_start:
            self.evaluate()
        self._begin_update(state)

    def on_update(self, state: TrainerState, metrics: Metrics) -> None:
        events = self.events
        self.losses.append(metrics["loss"])
        self.unlogged.append(metrics | {"num_tokens": state.num_input_tokens_seen})
        events.fire("on_optimizer_step")
        events.state.global_step, events.state.epoch = state.global_step, state.global_step / self.per_epoch
        events.state.num_input_tokens_seen = state.num_input_tokens_seen
        events.fire("on_step_end")
        self._share_stop(state)
        # The step's last update waits for `on_step`, which knows the step's time and keeps evaluation out of it.
        self.waiting = state.should_stop or state.global_step % self.per_step == 0
        if not self.waiting:
            self._end_update(state)

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        if self.waiting:
            self.unlogged[-1]["step_time"] = metrics["step_time"] / self.per_step
            self._end_update(state)

    def on_end(self, state: TrainerState) -> None:
        seconds = time.perf_counter() - self.started
        speed = {"train_runtime": seconds, "train_steps_per_second": (state.global_step - self.resumed_at) / seconds}
        self.summary = self.events.log(speed | {"train_loss": fmean(self.losses or [0.0])})
        self.events.fire("on_train_end")

    def _begin_update(self, state: TrainerState) -> None:
        self._share_stop(state)
        if not state.finished:
            if state.global_step % self.per_epoch == 0:
                self.events.fire("on_epoch_begin")
            self.events.fire("on_step_begin")

    def _end_update(self, state: TrainerState) -> None:
        self._log_and_evaluate()
        self._share_stop(state)
        if state.should_stop or state.global_step % self.per_epoch == 0:
            self.events.fire("on_epoch_end")
            self._log_and_evaluate()
        self._begin_update(state)

    def _log_and_evaluate(self) -> None:
        if self.events.control.should_log and self.unlogged:
            self.events.log(average(self.unlogged) | {name: self.unlogged[-1][name] for name in LATEST})
            self.unlogged = []
        if self.events.control.should_evaluate:
            self.events.track_best(self.evaluate())

    def _share_stop(self, state: TrainerState) -> None:
        state.should_stop |= self.events.control.should_training_stop
