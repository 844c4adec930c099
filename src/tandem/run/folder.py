"""The run folder: which run it holds, and its config, metrics and rollouts."""

import datetime
import itertools
import json
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tandem.config.adapters import lineage
from tandem.config.files import dump_config
from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.monitor.reading import is_evaluation, read_metrics, step_files
from tandem.monitor.settings import read_settings
from tandem.run import damage
from tandem.run.checkpoints import Checkpoint, Checkpoints
from tandem.run.checksums import checksums, first_fault
from tandem.run.identity import Identity
from tandem.run.record import Record
from tandem.system import storage
from tandem.system.digest import to_json
from tandem.system.terminal import question
from tandem.types import Episode, Group, Metrics, Prompt, Spans, TrainRow

logger = logging.getLogger(__name__)

MODELS = ("model", "adapter", "best")
# These are the run's own only beside a run.json, so that moves last. The user's own files are never touched.
CONTENTS = ("checkpoints", *MODELS, "config.toml", "metrics.jsonl", "rollouts", "report.html")
RESULTS = ("model", "adapter", "config.toml", "metrics.jsonl", "report.html")  # run.json has their checksums
MODEL_SETTINGS = "model-settings"  # for `tandem export`, where the model's own files do not describe it
BY_PRODUCTS = ("tensorboard", "wandb", MODEL_SETTINGS)  # they move with a run, but do not stand in a new one's way
LONGEST_COLUMN = 2000  # characters that are saved with the samples; a row may hold megabytes of test cases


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
        self._damaged_models: list[str] = []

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
        record = Record.read(self._record)
        may_be_untrained = not (self.path / "checkpoints").exists()
        if may_be_untrained and identity.changes_from(record.identity) and not _has_steps(read_metrics(self.path)):
            return None
        record.alterations(identity, self.accept_changes)
        return record

    def has_intact_models(self, finished: Record) -> bool:
        """Check a finished run's model and adapter. The user is told of any that must be written again."""
        has_adapter = finished.identity.config.lora or any(file.startswith("adapter/") for file in finished.crc32)
        for name in ("model", "adapter") if has_adapter else ("model",):
            if fault := damage.model_fault(self.path, name, finished.crc32):
                logger.warning(f"In {self.path}, {fault}. It must be written again from the last checkpoint.")
                self._damaged_models.append(name)
        return not self._damaged_models

    def review_finished(self, finished: Record) -> None:
        """Repair or name the other damaged files of a finished run."""
        config = finished.identity.config
        last_step = finished.finished_step or 0
        faults = {
            name: first_fault(self.path, {name: finished.crc32[name]}) for name in RESULTS if name in finished.crc32
        }
        if not read_settings(self.path):
            storage.write_text(self.path / "config.toml", dump_config(config))
            logger.warning(f"In {self.path}, config.toml was missing or damaged, and is written again from run.json.")
            faults.pop("config.toml", None)
        if faults.pop("report.html", None) or not (self.path / "report.html").exists():
            self.write_report()
        for lost in filter(None, [*faults.values(), *damage.lost_records(self.path, finished, last_step)]):
            logger.warning(f"In {self.path}, {lost}.")
        self.checkpoints.warn_of_damage(read_newest=True)
        if fault := damage.best_fault(self.path, last_step):
            raise TandemError(f"The run in {self.path} is finished, but {fault}. Restore best/, or delete it.")

    def review_resumed(self, earlier: Record, checkpoint: Checkpoint | None, last_step: int) -> None:
        """Name the damaged files of a run that resumes, and move a `best` that is of no use out of the way."""
        steps_done = checkpoint[0]["step"] if checkpoint else 0
        for lost in damage.lost_records(self.path, earlier, steps_done):
            logger.warning(f"In {self.path}, {lost}. The run goes on without it.")
        self.checkpoints.warn_of_damage(read_newest=False)
        if fault := damage.best_fault(self.path, last_step):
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
            self.record = Record(identity, evals_from=0)
        else:
            changes = earlier.alterations(identity, self.accept_changes)
            extended = earlier.extended if earlier.finished_step is None else not earlier.is_finished(identity)
            if earlier.has_another_length(identity) and identity.config.optimizer.schedule != "constant":
                logger.warning(
                    "The steps so far had the learning rates of the old length, so this run cannot give the weights "
                    "of a fresh run of the new one. --restart gives those."
                )
            for path in filter(Path.exists, (self.path / name for name in self._damaged_models)):
                aside = path.rename(self.next_aside() / path.name)  # the change may be the user's own
                logger.warning(f"What was in {path} is now in {aside}.")
            self.record = Record(identity, earlier.id, earlier.revision + bool(changes), extended=extended)
            for key, change in changes.items():
                logger.warning(f"Going on with a change to {key}: {change}.")
            self.record.evals_from = step + 1 if earlier.evals_from is None else earlier.evals_from
            self.record.accepted = dict(earlier.accepted)
            if changes:
                digests = [key for key in changes if key in earlier.identity.digests | identity.digests]
                self.record.accepted[str(self.record.revision)] = {"step": step, "digests": digests}
                kept = self.path / f"config-{self.record.revision}.toml"
                storage.write_text(kept, dump_config(earlier.identity.config))
        self.record.started = started
        self.record.write(self._record)
        note = f"# Python passed these in place of what is named here: {', '.join(from_python)}\n\n"
        storage.write_text(self.path / "config.toml", note * bool(from_python) + dump_config(identity.config))

    def rewind(self, step: int) -> list[Metrics]:
        """Forget what came after `step`, which will be done again. Returns the lines that stay in metrics.jsonl."""
        lines = self.read_metrics()
        if not step and _has_steps(lines):
            logger.warning(f"The run in {self.path} has no checkpoint, so it starts again from step 1.")
        kept = [line for line in lines if line["step"] <= step]
        storage.write_text(self._metrics, "".join(map(json_line, kept)))
        self.evaluated_step = max((line["step"] for line in kept if is_evaluation(line)), default=None)
        for name in ("rollouts", "evals"):
            last = step if name == "rollouts" else self.evaluated_step
            for saved, file in step_files(self.path / name).items():
                if last is None or saved > last:
                    (self.path / name / file).unlink()
        return kept

    def finish(self, step: int) -> None:
        """Mark the run as finished, once its model is saved."""
        self.write_report()
        self.record.finished_step = step
        self.record.crc32 = checksums(self.path, RESULTS)
        self.record.write(self._record)

    def record_step(self, metrics: Metrics, groups: list[Group]) -> None:
        """Write a step's samples, and then its line of metrics, which completes it."""
        self._record_samples("rollouts", metrics, groups)

    def record_evaluation(self, metrics: Metrics, groups: list[Group]) -> None:
        """The same for an evaluation."""
        self._record_samples("evals", metrics, groups)
        self.evaluated_step = metrics["step"]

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

    def read_metrics(self) -> list[Metrics]:
        """The whole lines of metrics.jsonl."""
        return list(read_metrics(self.path))

    def _record_samples(self, folder: str, metrics: Metrics, groups: list[Group]) -> None:
        if self.config.run.save_rollouts:
            write_samples(self.path / folder / f"step-{metrics['step']:06d}.jsonl", groups)
        with storage.writing(self._metrics), self._metrics.open("a") as file:
            file.write(json_line(metrics))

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


def write_samples(path: Path, groups: list[Group]) -> None:
    """Write a JSON Lines file with a line for each sample."""
    lines = (_rollout(index, group, sample) for index, group in enumerate(groups) for sample in group.samples)
    with storage.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_text(path, "".join(map(json_line, lines)))


def json_line(values: dict[str, Any]) -> str:
    """One line of a JSON Lines file. NaN becomes null, and what JSON cannot hold at all becomes text."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }
    return json.dumps(finite, default=str) + "\n"


def _has_steps(lines: Iterable[Metrics]) -> bool:
    return not all(map(is_evaluation, lines))


def _columns(prompt: Prompt) -> dict[str, Any]:
    """The row as JSON can hold it, without the column that is just the prompt."""
    columns = json.loads(to_json(prompt.columns), parse_constant=lambda _: None)
    as_prompt = (question(prompt), [{"role": "user", "content": question(prompt)}])
    columns.pop(next((name for name, value in columns.items() if value in as_prompt), None), None)
    for name, value in columns.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > LONGEST_COLUMN:
            columns[name] = f"{text[:LONGEST_COLUMN]}..."
    return columns


def _rollout(index: int, group: Group, sample: Episode) -> dict[str, Any]:
    first = group.samples[0]
    is_new_prompt = sample is first or sample.prompt.ids != first.prompt.ids
    main, *forks = sample.rows or [TrainRow(sample.prompt.tokens, [], logprobs={"sampler": []})]
    line = {
        "group": index,
        "source": group.prompt.where,
        **({"source_name": group.prompt.source_name} if group.prompt.source_name else {}),
        **({"prompt": question(sample.prompt)} if is_new_prompt else {}),
        **({"columns": _columns(group.prompt)} if sample is first else {}),
        **_tokens(main, sample.advantage),
        "completion": sample.text,
        "finish_reason": sample.finish_reason,
        "reward": sample.reward,
        "rewards": sample.rewards,
        "advantage": sample.advantage,
        "weight_version": main.weight_version,
        **({"extras": sample.extras} if sample.extras else {}),
    }
    if sample.spans is not None:
        line |= {"messages": sample.messages, **_marked(main, sample.spans[0] if sample.spans else [])}
        if forks:
            line["forks"] = [
                _tokens(row, sample.advantage) | _marked(row, spans)
                for row, spans in zip(forks, sample.spans[1:], strict=True)
            ]
    return line | {name: reason for name in ("failure", "skipped") if (reason := getattr(sample, name))}


def _tokens(row: TrainRow, advantage: float) -> dict[str, Any]:
    line = {"prompt_ids": row.prompt.ids, "completion_ids": row.ids, "logprobs": row.spread(row.logprobs["sampler"])}
    if "teacher" in row.logprobs:
        line["teacher_logprobs"] = row.spread(row.logprobs["teacher"])
    if any(value != advantage for value in row.advantages):
        line["advantages"] = row.spread(row.advantages)
    return line


def _marked(row: TrainRow, spans: Spans) -> dict[str, Any]:
    return {"loss_mask": list(map(bool, row.spread(row.loss_mask))), "spans": spans}
