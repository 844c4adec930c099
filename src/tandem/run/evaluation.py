"""When a run is evaluated, and the best model that it has had."""

import json
import logging
from pathlib import Path

from tandem.monitor.callback import Callback
from tandem.run.folder import RunFolder
from tandem.run.job import Job
from tandem.system.digest import digest
from tandem.system.interrupts import deferred
from tandem.system.storage import write_folder
from tandem.types import Group, Metrics

logger = logging.getLogger(__name__)

SCORING = {"samples", "temperature", "top_p", "top_k", "max_new_tokens"}


class Evaluator:
    def __init__(self, job: Job, folder: RunFolder, callback: Callback, *, scheduled: bool = True) -> None:
        """If it is not `scheduled`, someone else calls `evaluate`."""
        self.job, self.folder, self.callback, self.scheduled = job, folder, callback, scheduled

    def evaluate_if_due(self) -> None:
        state, every = self.job.state, self.job.config.run.eval_every
        due = state.step == 0 or state.finished or (every and state.step % every == 0)
        if due and self.scheduled and self.job.eval_prompts and self.folder.evaluated_step != state.step:
            self.evaluate()

    def evaluate(self) -> Metrics:
        state = self.job.state
        groups, metrics = self.job.sampler.evaluate(self.job.eval_prompts, state)
        line = {"step": state.step, **metrics}
        if self.job.config.eval.keep_best and metrics["eval/reward"] is not None:
            self._keep_if_best(line | {"conditions": self._conditions(groups)})
        with deferred():
            self.callback.on_eval(state, line, groups)
        return metrics

    def _conditions(self, groups: list[Group]) -> str:
        """Scores can be compared only where this is the same."""
        settings = self.job.config.eval.model_dump(include=SCORING, exclude_none=True)
        prompts = ((group.prompt.ids, group.prompt.columns) for group in groups)
        return digest([self.folder.record.revision, sorted(settings.items()), *prompts])

    def _keep_if_best(self, line: Metrics) -> None:
        def write(path: Path) -> None:
            self.job.learner.save_model(path)
            (path / "eval.json").write_text(json.dumps(line, indent=1))

        folder = self.folder.path / "best"
        best = json.loads((folder / "eval.json").read_text()) if (folder / "eval.json").exists() else None
        if best and best["conditions"] != line["conditions"]:
            aside, best = self.folder.next_aside(), None
            logger.warning(
                f"The evaluation has changed, so the best model so far is now {folder.rename(aside / 'best')}."
            )
        if best is None or line["eval/reward"] > best["eval/reward"]:
            write_folder(folder, write)
