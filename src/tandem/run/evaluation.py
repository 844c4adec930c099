"""Evaluates the model on held-out prompts, and keeps the best one that the run has had."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tandem.config.schema import EvalConfig
from tandem.run.checksums import checksums
from tandem.run.divergence import DivergenceCheck
from tandem.run.folder import RunFolder
from tandem.system.digest import digest
from tandem.system.storage import write_folder
from tandem.trainer.learner import Learner
from tandem.types import Generator, Group, Metrics, ServersLost, TrainerState, samples_of

logger = logging.getLogger(__name__)

SCORING = {"samples", "temperature", "top_p", "top_k", "max_new_tokens", "reward"}
COMPARABLE = 0.1  # the most by which two evaluations may differ in their share of skipped samples


@dataclass
class Evaluator:
    """Knows when an evaluation is due, carries it out, and keeps `best/`."""

    config: EvalConfig
    score: Callable[[TrainerState], tuple[list[Group], Metrics]]  # samples and scores the held-out prompts
    generator: Generator
    learner: Learner
    folder: RunFolder
    check: DivergenceCheck
    every: int | None  # steps between evaluations
    is_scheduled: bool  # otherwise none is ever due, though a callback may ask for one
    sets_learning_rate: bool

    def is_due(self, state: TrainerState) -> bool:
        """Evaluate before the first step, after the last, and every so many steps; but once for each."""
        due = state.step == 0 or state.finished or (self.every and state.step % self.every == 0)
        return bool(due and self.is_scheduled and self.folder.evaluated_step != state.step)

    def evaluate(self, state: TrainerState) -> tuple[list[Group], Metrics]:
        """Sample from the published weights, and save them as `best/` if they have the best reward so far."""
        try:
            groups, metrics = self.score(state)
        except ServersLost:
            self.generator.publish(state.step)  # which brings servers back
            groups, metrics = self.score(state)
        deciding = self.config.deciding_metric
        if deciding not in metrics:  # the names of episodes' own rewards are not known beforehand
            logger.warning(f"eval.reward: no sample has a reward named {self.config.reward!r}. Check the name.")
        skipped = fmean(bool(sample.skipped) for sample in samples_of(groups))
        if self.config.keep_best and metrics.get(deciding) is not None:
            line = {"step": state.step, **metrics, "conditions": self._conditions(groups)}
            self._keep_if_best(line | {"skipped": skipped} if skipped else line)
        return groups, metrics

    def _conditions(self, groups: list[Group]) -> str:
        """Hash the evaluation's prompts and settings. Scores can be compared only where this is the same."""
        settings = self.config.model_dump(include=SCORING, exclude_none=True)
        prompts = ((group.prompt.ids, group.prompt.columns) for group in groups)
        return digest([self.folder.record.revision, sorted(settings.items()), *prompts])

    def _is_better(self, line: Metrics, best: Metrics) -> bool:
        """Compare two evaluations. The few samples that an outage has left never outweigh a whole evaluation."""
        more_skipped = line.get("skipped", 0.0) - best.get("skipped", 0.0)
        if abs(more_skipped) > COMPARABLE:
            return more_skipped < 0
        return line[self.config.deciding_metric] > best[self.config.deciding_metric]

    def _keep_if_best(self, line: Metrics) -> None:
        def write(path: Path) -> None:
            self.learner.save_model(path)
            if self.learner.has_adapters:  # beside the merged weights, `from_pretrained` would apply it a second time
                self.learner.save_adapter(path / "adapter")
            (path / "eval.json").write_text(json.dumps(line | {"crc32": checksums(path)}, indent=1))

        folder = self.folder.path / "best"
        best = json.loads((folder / "eval.json").read_text()) if (folder / "eval.json").exists() else None
        if best and best["conditions"] != line["conditions"]:
            aside = folder.rename(self.folder.next_aside() / "best")
            logger.warning(f"The evaluation has changed, so the best model so far is now {aside}.")
            best = None
        if best is None or self._is_better(line, best):
            self.check.require_sound(line["step"])
            write_folder(folder, write)
