"""When a run is evaluated, and the best model that it has had."""

import json
from pathlib import Path

from tandem.interrupts import deferred
from tandem.job import Job
from tandem.monitor.callback import Callback
from tandem.monitor.run_folder import RunFolder
from tandem.resume.storage import write_folder
from tandem.rollout import Metrics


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
        if self.job.config.eval.keep_best and self._is_best(metrics["eval/reward"]):
            write_folder(self.folder.path / "best", lambda path: self._write_best(path, line))
        with deferred():
            self.callback.on_eval(state, line, groups)
        return metrics

    def _is_best(self, reward: float | None) -> bool:
        record = self.folder.path / "best" / "eval.json"
        return reward is not None and (not record.exists() or reward > json.loads(record.read_text())["eval/reward"])

    def _write_best(self, path: Path, line: Metrics) -> None:
        self.job.learner.save_model(path)
        (path / "eval.json").write_text(json.dumps(line, indent=1))
