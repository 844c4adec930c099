"""The run folder: which run it holds, and its config, metrics and rollouts."""

import datetime
import itertools
import json
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.config.adapters import lineage
from tandem.config.files import dump_config
from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.monitor.reading import read_metrics, step_files
from tandem.run.checkpoints import Checkpoint, Checkpoints
from tandem.run.checksums import checksums, first_fault
from tandem.run.identity import Identity
from tandem.run.migration import upgrade_line
from tandem.run.pinning import Commits, pin
from tandem.run.record import Phase, Record
from tandem.run.rollouts import json_line, samples_file, write_images, write_samples
from tandem.system import storage
from tandem.types import Group, Metrics

logger = logging.getLogger(__name__)

MODELS = ("model", "adapter", "best")
# These are the run's own only beside a run.json, so that moves last. The user's own files are never touched.
CONTENTS = ("checkpoints", *MODELS, "config.toml", "metrics.jsonl", "rollouts", "report.html")
MODEL_SETTINGS = "model-settings"  # for `tandem export`, where the model's own files do not describe it
BY_PRODUCTS = ("tensorboard", "wandb", MODEL_SETTINGS)  # they move with a run, but do not stand in a new one's way
FOR_REPLAY = ("updates", "position", "weights_checksum")  # in a step's line, but no metrics: callbacks do not get them


class RunFolder:
    """Decides whether the run in a folder goes on or makes way, and writes its records."""

    def __init__(self, config: Config, *, restart: bool = False, accept_changes: bool = False) -> None:
        assert config.run.dir is not None
        self.config = config
        self.restart = restart
        self.accept_changes = accept_changes
        self.path = Path(config.run.dir)
        self.model_dir = self.path / "model"
        self.checkpoints = Checkpoints(self.path / "checkpoints", config.run.keep_checkpoints)
        self.evaluated_step: int | None = None
        self._metrics = self.path / "metrics.jsonl"
        self._record = self.path / "run.json"
        self._commits: Commits = {}

    def pinned_config(self) -> Config:
        """Pin what the config takes from the hub: to the commits of the run that is here, or else to the newest."""
        resumes = self._record.exists() and not self.restart
        self._commits = Record.read(self._record).commits if resumes else {}
        self.config = pin(self.config, self._commits, resumes=resumes)
        return self.config

    def earlier_run(self, identity: Identity) -> Record | None:
        """The run here to go on with. Raises if there is one that cannot be; changes nothing."""
        held = [self.path / name for name in CONTENTS if (self.path / name).exists()]
        if held and not self._record.exists():
            raise InputError(
                f"run.dir: {held[0]} is not from a Tandem run, and is in the way; or else {self._record} is missing. "
                "Choose another run.dir, or restore that file."
            )
        if any(Path(model.name).is_relative_to(path) for path in held for model in lineage(self.config.model)):
            raise InputError(f"run.dir: the model to train is inside {self.path}, and would be moved. Choose another.")
        if self.restart or not self._record.exists():
            return None
        record = Record.read(self._record, identity)
        self.accept_changes |= record.is_new_fork
        may_be_untrained = not (self.path / "checkpoints").exists()
        if may_be_untrained and identity.changes_from(record.identity) and not _has_steps(read_log(self.path)):
            return None
        record.alterations(identity, self.accept_changes)
        return record

    def check_models(self, finished: Record) -> None:
        """Raise TandemError if a model that the finished run saved is damaged."""
        if fault := first_fault(self.path, finished.crc32) if self.model_dir.is_dir() else "model/ is missing":
            raise TandemError(
                f"The run in {self.path} is finished, but {fault}. `tandem export {self.path} NEW_FOLDER` writes its "
                "model again, and with --adapter its adapter."
            )
        if fault := self._best_fault(finished.finished_step or 0):
            raise TandemError(f"The run in {self.path} is finished, but {fault}. Restore best/, or delete it.")

    def set_aside_unusable_best(self, last_step: int) -> None:
        """Move `best` out of the way if it is damaged, or is from after the step at which the run will end."""
        if fault := self._best_fault(last_step):
            aside = (self.path / "best").rename(self.next_aside() / "best")
            logger.warning(f"In {self.path}, {fault}. It is now {aside}, and later evaluations choose a new best.")

    def checkpoint_of(self, earlier: Record | None) -> Checkpoint | None:
        """The checkpoint to resume from, if there is an earlier run and it has one."""
        checkpoint = None if earlier is None else self.checkpoints.newest()
        if checkpoint is None and earlier is not None and earlier.finished_step:
            raise InputError(
                f"run.dir: the finished run in {self.path} has no checkpoint to go on from. "
                "Pass --restart, or train its model/ in another run.dir."
            )
        return checkpoint

    def begin(
        self, identity: Identity, earlier: Record | None, from_python: list[str], started: datetime.datetime, step: int
    ) -> None:
        """Write run.json and the resolved config. `from_python` names the inputs that the config does not describe.

        `step` is the one after which the run goes on.
        """
        for name in (*MODELS, MODEL_SETTINGS):
            storage.recover(self.path / name)
        if earlier is None:
            self._move_aside()
            self.record = Record(identity, started)
        else:
            changes = earlier.alterations(identity, self.accept_changes)
            extended = earlier.extended if earlier.finished_step is None else not earlier.is_finished(identity)
            if earlier.has_another_length(identity) and identity.config.optimizer.schedule != "constant":
                logger.warning(
                    "The steps so far had the learning rates of the old length, so this run cannot give the weights "
                    "of a fresh run of the new one. --restart gives those."
                )
            self.record = Record(identity, started, earlier.id, earlier.revision + bool(changes), extended=extended)
            for notice in earlier.notices:
                logger.warning(f"An earlier release of Tandem began this run. {notice}")
            for key, change in changes.items():
                logger.warning(f"Going on with a change to {key}: {change}.")
            self.record.accepted = dict(earlier.accepted)
            self.record.phases = [phase for phase in earlier.phases if phase.after_step < step]
            self.record.forked_from = earlier.forked_from
            if changes:
                digests = [key for key in changes if key in earlier.identity.digests | identity.digests]
                self.record.accepted[str(self.record.revision)] = {"step": step, "digests": digests}
                kept = self.path / f"config-{self.record.revision}.toml"
                storage.write_text(kept, dump_config(earlier.identity.config), private=True)
        self.record.commits = self._commits
        self.record.write(self._record)
        note = f"# Python passed these in place of what is named here: {', '.join(from_python)}\n\n"
        text = note * bool(from_python) + dump_config(identity.config)
        storage.write_text(self.path / "config.toml", text, private=True)

    def begin_phase(self, step: int, max_steps: int) -> None:
        """Record the settings of the steps after `step`, so that they can be repeated."""
        phase = Phase(step, max_steps, self.record.identity.config)
        if not self.record.phases or replace(self.record.phases[-1], after_step=step) != phase:
            self.record.phases.append(phase)
            self.record.write(self._record)

    def rewind(self, step: int) -> list[Metrics]:
        """Forget what came after `step`, which will be done again. Returns the metrics of the lines that stay."""
        lines = read_log(self.path)
        if not step and _has_steps(lines):
            logger.warning(f"The run in {self.path} has no checkpoint, so it starts again from step 1.")
        kept = [line for line in lines if line["step"] <= step]
        if lost := set(range(1, step + 1)) - {line["step"] for line in kept if line["kind"] == "step"}:
            logger.warning(f"{self._metrics} has no whole line for step {min(lost)}. The run goes on without it.")
        storage.write_text(self._metrics, "".join(map(json_line, kept)))
        self.evaluated_step = max((line["step"] for line in kept if line["kind"] == "eval"), default=None)
        for name in ("rollouts", "evals"):
            for saved, file in step_files(self.path / name).items():
                if saved > step:
                    (self.path / name / file).unlink()
        return [{name: value for name, value in line.items() if name not in FOR_REPLAY} for line in kept]

    def finish(self, step: int) -> None:
        """Mark the run as finished, once its model is saved."""
        self.write_report()
        self.record.finished_step = step
        self.record.crc32 = checksums(self.path, ("model", "adapter"))
        self.record.write(self._record)

    def append(self, line: Metrics, groups: list[Group], tokenizer: Any = None) -> None:
        """Write the samples of a step or an evaluation, and then its line of metrics, which completes it."""
        is_evaluation = line["kind"] == "eval"
        if self.config.run.save_rollouts:
            write_images(self.path, groups)
            folder = self.path / ("evals" if is_evaluation else "rollouts")
            write_samples(samples_file(folder, line["step"]), groups, tokenizer)
        with storage.writing(self._metrics), self._metrics.open("a") as file:
            file.write(json_line(line))
        if is_evaluation:
            self.evaluated_step = line["step"]

    def flush(self) -> None:
        """Make sure that the metrics are on the disk."""
        with storage.writing(self._metrics):
            storage.flush(self._metrics)

    def write_report(self) -> None:
        """Bring report.html up to date."""
        from tandem.monitor.report import write_report

        try:
            write_report([self.path], self.path / "report.html")
        except Exception as error:  # a page is not worth a run
            logger.warning(f"report.html was not written: {error}")

    def next_aside(self) -> Path:
        """A new folder for what must make way."""
        aside = next(path for n in itertools.count(1) if not (path := self.path / "previous" / str(n)).exists())
        aside.mkdir(parents=True)
        return aside

    def _best_fault(self, last_step: int) -> str | None:
        """Say what is wrong with `best`, if it exists. Its eval.json has its checksums."""
        if not (self.path / "best").exists():
            return None
        try:
            line = json.loads((self.path / "best/eval.json").read_text())
            if line["step"] > last_step:
                return f"best/ is from step {line['step']}, and the run ends at step {last_step}"
            return first_fault(self.path, {f"best/{file}": crc for file, crc in line.get("crc32", {}).items()})
        except (OSError, ValueError, KeyError, TypeError):
            return "best/eval.json cannot be read"

    def _contents(self) -> list[str]:
        """The names of all that moves with a run, in order."""
        revisions = (path.name for path in self.path.glob("config-*.toml") if path.stem[7:].isdecimal())
        return [*CONTENTS, *BY_PRODUCTS, *revisions, self._record.name]

    def _move_aside(self) -> None:
        if not self._record.exists():
            return
        aside = self.next_aside()
        for file in step_files(self.path / "evals").values():  # the user may have kept other things in evals/
            os.renames(self.path / "evals" / file, aside / "evals" / file)
        for name in self._contents():
            if (self.path / name).exists():
                (self.path / name).rename(aside / name)
        logger.warning(f"The earlier run in {self.path} is now in {aside}.")


def read_log(run_dir: Path) -> list[Metrics]:
    """Read the whole lines of metrics.jsonl. The `kind` of each is "step" or "eval"."""
    return list(map(upgrade_line, read_metrics(run_dir)))


def _has_steps(lines: Iterable[Metrics]) -> bool:
    return any(line["kind"] == "step" for line in lines)
