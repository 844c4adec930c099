"""What `transformers` callbacks see, and the log and evaluations that they steer."""

from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler

from tandem.errors import InputError
from tandem.launch import ranks
from tandem.monitor.callback import Callback
from tandem.trl.config import GRPOConfig
from tandem.types import Metrics

# A callback that relies on one of these would silently do nothing.
MISSING_EVENTS = ("on_pre_optimizer_step", "on_substep_end")


class Events:
    """Calls `transformers` callbacks, and keeps the state and the control that they see."""

    def __init__(self, args: GRPOConfig, model: Any, tokenizer: Any) -> None:
        self.args = args
        self.native_callbacks: list[Callback] = []
        # The flow callback is what gives logging_steps, eval_steps and the like their meaning in TRL.
        self._handler = CallbackHandler([transformers.DefaultFlowCallback], model, tokenizer, None, None)
        self.reset()

    def reset(self) -> None:
        """Begin with a new state and control, as each `train()` does."""
        leads = not ranks.is_follower()
        self.state = transformers.TrainerState(is_world_process_zero=leads, is_local_process_zero=leads)
        self.control = transformers.TrainerControl()

    def add(self, callback: Any) -> None:
        """Add a callback of `transformers` or of Tandem, as an instance or a class."""
        instance = callback() if isinstance(callback, type) else callback
        if isinstance(instance, Callback):
            self.native_callbacks.append(instance)
            return
        if not isinstance(instance, transformers.TrainerCallback):
            raise InputError(f"callbacks: {callback!r} is not a transformers.TrainerCallback or a tandem.Callback.")
        for event in MISSING_EVENTS:
            if getattr(type(instance), event) is not getattr(transformers.TrainerCallback, event):
                raise InputError(f"callbacks: {type(instance).__name__}.{event} is not supported. Use on_step_end.")
        self._handler.add_callback(instance)

    def fire(self, event: str, *details: Any) -> None:
        """Call this method of each `transformers` callback."""
        self.control = getattr(self._handler, event)(self.args, self.state, self.control, *details)
        if self.control.should_epoch_stop:
            raise InputError("callbacks: control.should_epoch_stop is not supported. Use should_training_stop.")

    def log(self, logs: Metrics) -> Metrics:
        """Add an entry to the log's history, tell the callbacks, and return it."""
        logs = logs | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.fire("on_log", logs)
        return logs

    def log_evaluation(self, metrics: Metrics, prefix: str = "eval") -> Metrics:
        """Log an evaluation under TRL's names, and return the entry."""
        logs = self.log({f"{prefix}_{name.removeprefix('eval/')}": value for name, value in metrics.items()})
        self.fire("on_evaluate", logs)
        return logs

    def track_best(self, logs: Metrics) -> None:
        """Keep `state.best_metric` up to date. Early stopping compares each evaluation with it."""
        if not self.args.metric_for_best_model:
            return
        name = f"eval_{self.args.metric_for_best_model.removeprefix('eval_')}"
        if name not in logs:
            raise InputError(f"metric_for_best_model: there is no {name}. Choose one of {', '.join(logs)}.")
        value = logs[name]
        best = self.state.best_metric
        sign = 1 if self.args.greater_is_better else -1
        if value is not None and (best is None or sign * value > sign * best):
            self.state.best_metric = value
            self.state.best_global_step = self.state.global_step
