"""Sends a TRL script's logs to the Weights & Biases run of its process, and shows its completions."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.integrations.integration_utils import rewrite_logs

from tandem.errors import InputError
from tandem.monitor.reading import numbers
from tandem.run.folder import RunFolder
from tandem.system.terminal import question
from tandem.types import Group, Metrics

logger = logging.getLogger(__name__)

MADE_UP_NAME = r"([a-z]+-[a-z]+-\d+)?"  # what the service calls a run that has no name: "lucky-river-7"


class Wandb(transformers.TrainerCallback):
    """Logs under TRL's names to `wandb.run`. Where the script has started none, it starts one, and leaves it open."""

    _started: Any = None  # the last run that this class started

    def __init__(self) -> None:
        self._run: Any = None
        self._has_failed = False
        self._groups: list[Group] = []

    def open(self, args: Any, folder: RunFolder) -> None:
        """Start a run for a training, unless the script has one."""
        import wandb

        try:
            if wandb.run is not None and wandb.run is Wandb._started and wandb.run.id != folder.record.id:
                wandb.finish()  # it is an earlier training's
            if wandb.run is None:
                Wandb._started = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "tandem"),
                    name=args.run_name or os.environ.get("WANDB_NAME", folder.path.name),
                    id=folder.record.id,
                    resume="allow",
                    dir=folder.path,
                )
        except wandb.Error as error:
            advice = "Run `wandb login`, or set WANDB_MODE=offline."
            raise InputError(f"report_to: wandb did not start: {error} {advice}") from None
        self._has_failed = False
        self._follow(args)

    def record_step(self, update: int, metrics: Metrics, groups: list[Group]) -> None:
        """Keep a step's samples for the table. A run that Tandem started also gets the line of metrics.jsonl."""
        self._groups = groups
        if self._run is not None and self._run is Wandb._started:
            with self._tolerating_failure():
                self._run.log(numbers(metrics) | {"train/global_step": update})

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Send one entry of the log, with the latest completions if `log_completions` is set."""
        self._follow(args)
        if self._run is None:
            return
        with self._tolerating_failure():
            row = rewrite_logs(logs) | {"train/global_step": state.global_step}
            if args.log_completions and self._groups and "reward" in logs:
                row["completions"] = self._table(state.global_step, args.log_unique_prompts)
            self._run.log(row)

    def _follow(self, args: Any) -> None:
        """Turn to the run that is open now, and record the options in it. A script may start or finish one any time."""
        import wandb

        if self._has_failed or wandb.run is self._run:
            return
        self._run = run = wandb.run
        if run is None:
            return
        with self._tolerating_failure():
            if args.run_name and re.fullmatch(MADE_UP_NAME, run.name or ""):
                run.name = args.run_name
            run.config.update(args.to_dict(), allow_val_change=True)
            run.define_metric("train/global_step")
            run.define_metric("*", step_metric="train/global_step", step_sync=True)

    def _table(self, update: int, one_per_prompt: bool) -> Any:
        import wandb

        rows = [
            {"step": update, "prompt": question(group.prompt), "completion": sample.text}
            | sample.rewards
            | {name: str(value) for name, value in sample.extras.items()}
            | {"advantage": sample.advantage}
            for group in self._groups
            for sample in group.samples[: 1 if one_per_prompt else None]
        ]
        columns: list[Any] = list({name: None for row in rows for name in row})
        return wandb.Table(columns=columns, data=[[row.get(name) for name in columns] for row in rows])

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # no dashboard is worth a run
            self._run = None
            self._has_failed = True
            logger.warning(f"report_to: wandb failed, and the run goes on without it: {error}")
