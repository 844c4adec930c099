"""Passes evaluations to a learning-rate schedule that follows them."""

from collections.abc import Sequence

from tandem.errors import InputError, did_you_mean
from tandem.monitor.callback import Callback
from tandem.trainer.learner import Learner
from tandem.types import Group, Metrics, TrainerState


class ScheduleFeed(Callback):
    """Gives the schedule each evaluation after the first update, once.

    An evaluation may come after its step's checkpoint. So a resumed run takes the earlier ones from its metrics.
    """

    def __init__(self, learner: Learner, metric: str, state: TrainerState, history: Sequence[Metrics]) -> None:
        self.learner = learner
        self.metric = metric
        self._observed_at = 0
        for line in history:
            if 0 < line.get("global_step", 0) <= state.global_step:
                self._observe(line)

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self._observe(metrics)

    def _observe(self, line: Metrics) -> None:
        wanted = self.metric
        scores = {name.replace("/", "_"): value for name, value in line.items()}  # so that TRL's names match too
        if wanted.replace("/", "_") not in scores:
            hint = did_you_mean(wanted, line) or f" Choose one of {', '.join(line)}."
            raise InputError(f"optimizer.schedule_metric: an evaluation has no {wanted}.{hint}")
        score = scores[wanted.replace("/", "_")]
        if score is not None and line["global_step"] > self._observed_at:
            self._observed_at = line["global_step"]
            self.learner.observe_evaluation(score)
