"""Sends a TRL script's logs to trackio, MLflow and the like, through their callbacks in `transformers`."""

import logging
from functools import partial
from typing import Any

import transformers
from transformers.integrations import INTEGRATION_TO_CALLBACK, TrackioCallback

logger = logging.getLogger(__name__)

EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]


def callback_for(tracker: str) -> transformers.TrainerCallback:
    """Make a tracker's callback. If it fails, it warns once and the run goes on."""
    callback = _Trackio() if tracker == "trackio" else INTEGRATION_TO_CALLBACK[tracker]()
    has_failed = False

    def tolerating_failure(method: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal has_failed
        try:
            return None if has_failed else method(*arguments, **keywords)
        except Exception as error:  # no dashboard is worth a run
            has_failed = True
            logger.warning(f"report_to: {tracker} failed, and the run goes on without it: {error}")
            return None

    for event in EVENTS:
        setattr(callback, event, partial(tolerating_failure, getattr(callback, event)))
    return callback


class _Trackio(TrackioCallback):
    """Logs to the script's own run, if it has one, and leaves that for the script to finish."""

    _script_owns_run = False

    def setup(self, *arguments: Any, **keywords: Any) -> None:
        self._script_owns_run = self._trackio.context_vars.current_run.get() is not None
        if not self._script_owns_run:
            super().setup(*arguments, **keywords)
        self._initialized = True

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        if not self._script_owns_run:
            super().on_train_end(*arguments, **keywords)
        self._initialized = False
