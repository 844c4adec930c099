"""Calls the `transformers` callbacks of a script, and keeps their state."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler, ExportableState

from tandem.errors import InputError
from tandem.monitor.callback import Callback
from tandem.system.storage import write_text
from tandem.trl.config import GRPOConfig
from tandem.types import Metrics

# A callback that relies on one of these would silently do nothing.
MISSING_EVENTS = ("on_pre_optimizer_step", "on_substep_end")
HISTORY = ("log_history", "best_metric", "best_global_step", "best_model_checkpoint")


class Events(CallbackHandler):
    """Calls `transformers` callbacks, and keeps the state and the control that they see."""

    def __init__(self, args: GRPOConfig, model: Any, tokenizer: Any) -> None:
        self.args = args
        self.native_callbacks: list[Callback] = []
        # The flow callback is what gives logging_steps, eval_steps and the like their meaning in TRL.
        super().__init__([transformers.DefaultFlowCallback], model, tokenizer, None, None)
        self.reset()

    def reset(self) -> None:
        """Begin with a new state and control, as each `train()` does."""
        process = self.args.distributed_state
        self.state = transformers.TrainerState(
            is_world_process_zero=process.is_main_process, is_local_process_zero=process.is_local_main_process
        )
        self.control = transformers.TrainerControl()

    def add_callback(self, callback: Any) -> None:
        """Add a callback of `transformers` or of Tandem, as an instance or a class."""
        instance = callback() if isinstance(callback, type) else callback
        if not isinstance(instance, Callback | transformers.TrainerCallback):
            raise InputError(f"callbacks: {callback!r} is not a transformers.TrainerCallback or a tandem.Callback.")
        if isinstance(instance, Callback):
            self.native_callbacks.append(instance)
        if not isinstance(instance, transformers.TrainerCallback):
            return
        for event in MISSING_EVENTS:
            if getattr(type(instance), event) is not getattr(transformers.TrainerCallback, event):
                raise InputError(f"callbacks: {type(instance).__name__}.{event} is not supported. Use on_step_end.")
        super().add_callback(instance)

    def pop_callback(self, callback: Any) -> Any:
        """Remove a callback, or the first of a class, and return it. None if there is none."""
        found = None
        for members in (self.callbacks, self.native_callbacks):  # one of both kinds is in both
            for member in members:
                if isinstance(member, callback) if isinstance(callback, type) else member is callback:
                    members.remove(member)
                    found = callback = member
                    break
        return found

    def save_state(self, file: Path) -> None:
        """Write trainer_state.json, with the state of the callbacks that export theirs."""
        exporting = [member for member in self.callbacks if isinstance(member, ExportableState)]
        self.state.stateful_callbacks = transformers.TrainerState(stateful_callbacks=exporting).stateful_callbacks
        write_text(file, json.dumps(asdict(self.state), indent=2, default=_plain))

    def restore(self, saved: dict[str, Any]) -> None:
        """Take the history, and if asked the callbacks' state, from the contents of a trainer_state.json."""
        vars(self.state).update({name: saved[name] for name in HISTORY if name in saved})
        if not self.args.restore_callback_states_from_checkpoint:
            return
        for name, states in saved.get("stateful_callbacks", {}).items():
            members = [member for member in self.callbacks if type(member).__name__ == name]
            for member, state in zip(members, states if isinstance(states, list) else [states], strict=False):
                vars(member).update(state["attributes"])

    def fire(self, event: str, *details: Any) -> None:
        """Call this method of each `transformers` callback."""
        self.control = getattr(self, event)(self.args, self.state, self.control, *details)
        if self.control.should_epoch_stop:
            raise InputError("callbacks: control.should_epoch_stop is not supported. Use should_training_stop.")

    def track_best(self, logs: Metrics) -> bool:
        """Keep `state.best_metric` up to date, and return whether this evaluation is the best so far."""
        if not self.args.metric_for_best_model:
            return False
        name = f"eval_{self.args.metric_for_best_model.removeprefix('eval_')}"
        if name not in logs:
            raise InputError(f"metric_for_best_model: there is no {name}. Choose one of {', '.join(logs)}.")
        value = logs[name]
        best = self.state.best_metric
        sign = 1 if self.args.greater_is_better else -1
        if value is None or (best is not None and sign * value <= sign * best):
            return False
        self.state.best_metric = value
        self.state.best_global_step = self.state.global_step
        return True


def _plain(value: Any) -> Any:
    """Convert what JSON cannot hold, such as the tensors and NumPy numbers that callbacks log."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
