"""Sends a script's log to the services of `report_to`, through their callbacks in `transformers`."""

import copy
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from transformers import integrations

from tandem.monitor.callback import Callback
from tandem.monitor.reading import numbers
from tandem.monitor.trackers import is_installed
from tandem.system.redaction import HIDDEN, redact_urls
from tandem.system.terminal import question
from tandem.trl.options import Options
from tandem.types import Group, Metrics, TrainerState

logger = logging.getLogger(__name__)

ALL = ("tensorboard", "wandb")
MADE_UP_NAME = r"([a-z]+-[a-z]+-\d+)?"  # what wandb calls a run that has no name: "lucky-river-7"


def tracker_callbacks(args: Options, write_model: Callable[[Path], None]) -> Iterator[Any]:
    """Yield a callback for each service that is installed, and give a notice for the others."""
    asked = [args.report_to] if isinstance(args.report_to, str) else list(args.report_to or ())
    installed = integrations.get_available_reporting_integrations() if asked else []
    installed = [name for name in installed if name not in ALL or is_installed(name)]
    if missed := [name for name in asked if name not in (*installed, "all", "none")]:
        logger.warning(f"report_to: nothing goes to {', '.join(missed)}. Check the name, and install its package.")
    makers = integrations.INTEGRATION_TO_CALLBACK | {"wandb": partial(_Wandb, write_model), "trackio": _Trackio}
    for name in installed:
        if name in asked or ("all" in asked and name in ALL):
            yield _guarded(name, makers[name]())


def _guarded(name: str, callback: Any) -> Any:
    """Keep free-form options from a tracker's callback. If the callback fails, warn once and go on without it."""
    has_failed = False

    def call(method: Any, first: Any, *others: Any, **keywords: Any) -> Any:
        nonlocal has_failed
        if has_failed:
            return None
        if "logs" in keywords:
            keywords["logs"] = {key: value for key, value in keywords["logs"].items() if value is not None}
        try:
            return method(_redacted(first) if isinstance(first, Options) else first, *others, **keywords)
        except Exception as error:  # no dashboard is worth a run
            has_failed = True
            logger.warning(f"report_to: {name} failed, and the run goes on without it: {error}")
            return None

    for event in [event for event in dir(callback) if event.startswith("on_")]:
        setattr(callback, event, partial(call, getattr(callback, event)))
    return callback


def _redacted(args: Options) -> Options:
    """Copy the options for a tracker. Dicts are hidden, and so are a subclass's own options, except for numbers."""
    known = {option.name for option in fields(Options)}
    shown = copy.copy(args)
    for option in fields(args):
        value = getattr(args, option.name)
        if isinstance(value, dict) or not (option.name in known or isinstance(value, int | float | None)):
            setattr(shown, option.name, HIDDEN)
        elif isinstance(value, str) and "://" in value:
            setattr(shown, option.name, redact_urls(value))
    return shown


class _Wandb(integrations.WandbCallback, Callback):
    """Also shows the completions, and gives a run that it starts the lines of metrics.jsonl."""

    started: Any = None  # the last run that any trainer has started

    def __init__(self, write_model: Callable[[Path], None]) -> None:
        super().__init__()
        self._write_model = write_model
        self._run: Any = None
        self._groups: list[Group] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        wandb = self._wandb
        if wandb.run is not None and wandb.run is _Wandb.started and not state.global_step:
            wandb.finish()  # it is an earlier training's
        if wandb.run is None:
            folder = Path(args.output_dir).expanduser().absolute()
            name = args.run_name or os.environ.get("WANDB_NAME", folder.name)
            _Wandb.started = wandb.init(project=os.environ.get("WANDB_PROJECT", "tandem"), name=name, dir=folder)
        self._follow(args, state, model)

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self._groups = groups
        if self._wandb.run is not None and self._wandb.run is _Wandb.started:
            self._wandb.log(numbers(metrics) | {"train/global_step": state.global_step})

    def on_log(self, args: Any, state: Any, control: Any, model: Any = None, logs: Any = None, **_: Any) -> None:
        if self._wandb.run is not None:
            self._follow(args, state, model)
            if args.log_completions and self._groups and "reward" in logs:
                self._wandb.log({"completions": self._table(state.global_step, args.log_unique_prompts)}, commit=False)
            super().on_log(args, state, control, model, logs)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Upload the model for WANDB_LOG_MODEL. The inherited method would save it through a `transformers.Trainer`."""
        if self._log_model.is_enabled and (run := self._wandb.run) is not None:
            with tempfile.TemporaryDirectory() as folder:
                self._write_model(Path(folder))
                run.log_artifact(folder, name=f"model-{run.id}", type="model", aliases=["final_model"])

    def _follow(self, args: Any, state: Any, model: Any) -> None:
        """Record the options in the run that is open now. A script may start or finish one at any time."""
        if self._wandb.run is not self._run:
            self._run = self._wandb.run
            if args.run_name and re.fullmatch(MADE_UP_NAME, self._run.name or ""):
                self._run.name = args.run_name
            self.setup(args, state, model)

    def _table(self, update: int, one_per_prompt: bool) -> Any:
        rows = [
            {"step": update, "prompt": question(group.prompt), "completion": sample.text}
            | sample.rewards
            | {name: str(value) for name, value in sample.extras.items()}
            | {"advantage": sample.advantage}
            for group in self._groups
            for sample in group.samples[: 1 if one_per_prompt else None]
        ]
        columns = list({name: None for row in rows for name in row})
        return self._wandb.Table(columns=columns, data=[[row.get(name) for name in columns] for row in rows])


class _Trackio(integrations.TrackioCallback):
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
