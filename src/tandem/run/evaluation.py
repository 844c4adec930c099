"""Evaluates the model on held-out prompts, and keeps the best one that the run has had."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from tandem.rollout.sampler import Sampler
from tandem.run.checksums import checksums
from tandem.run.divergence import DivergenceCheck
from tandem.run.folder import RunFolder
from tandem.system.digest import digest
from tandem.system.storage import write_folder
from tandem.trainer.learner import Learner
from tandem.types import Group, Metrics, Prompt, ServersLost, TrainerState

logger = logging.getLogger(__name__)

SCORING = {"samples", "temperature", "top_p", "top_k", "max_new_tokens", "reward"}


class Evaluator:
    """Knows when an evaluation is due, and carries it out."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        sampler: Sampler,
        learner: Learner,
        folder: RunFolder,
        check: DivergenceCheck,
        *,
        scheduled: bool,
    ) -> None:
        """If it is not `scheduled`, no evaluation is ever due, and a callback asks for them."""
        self.prompts = prompts
        self.sampler = sampler
        self.learner = learner
        self.folder = folder
        self.check = check
        self.scheduled = scheduled
        self.config = sampler.config
        self._deciding = self.config.eval.deciding_metric

    def is_due(self, state: TrainerState) -> bool:
        """Before the first step, after the last, and every `run.eval_every` steps; but once for each."""
        every = self.config.run.eval_every
        due = state.step == 0 or state.finished or (every and state.step % every == 0)
        return bool(due and self.scheduled and self.prompts and self.folder.evaluated_step != state.step)

    def evaluate(self, state: TrainerState) -> tuple[list[Group], Metrics]:
        """Sample from the published weights, and save them as `best/` if they have the best reward so far."""
        try:
            groups, metrics = self.sampler.evaluate(self.prompts, state)
        except ServersLost:
            self.sampler.generator.publish(state.step)  # which brings servers back
            groups, metrics = self.sampler.evaluate(self.prompts, state)
        if self._deciding not in metrics:  # the names of episodes' own rewards are not known beforehand
            logger.warning(f"eval.reward: no sample has a reward named {self.config.eval.reward!r}. Check the name.")
        if self.config.eval.keep_best and metrics.get(self._deciding) is not None:
            self._keep_if_best({"step": state.step, **metrics, "conditions": self._conditions(groups)})
        return groups, metrics

    def _conditions(self, groups: list[Group]) -> str:
        """Scores can be compared only where this is the same."""
        settings = self.config.eval.model_dump(include=SCORING, exclude_none=True)
        prompts = ((group.prompt.ids, group.prompt.columns) for group in groups)
        return digest([self.folder.record.revision, sorted(settings.items()), *prompts])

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
        if best is None or line[self._deciding] > best[self._deciding]:
            self.check.require_sound(line["step"])
            write_folder(folder, write)
