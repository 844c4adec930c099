"""Says, once each, when a run goes on without learning."""

import logging
from collections import defaultdict

from tandem.monitor.callback import Callback
from tandem.rollout import Group, Metrics, TrainerState, samples_of

logger = logging.getLogger(__name__)

CONSTANT_STEPS = 10


class Warnings(Callback):
    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.said: set[str] = set()
        self.scores: dict[str, set[float | None]] = defaultdict(set)

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        samples, step = samples_of(groups), f"Step {state.step}"
        if not any(group.has_signal for group in groups):
            self._once(
                "signal",
                f"{step}: no group has differing rewards, so it taught nothing. If this goes on, look at the samples "
                "with `tandem check`, or raise rollout.group_size or rollout.resample_rounds.",
            )
        if metrics["completions/clipped_ratio"] == 1:
            masked = "" if any(any(sample.loss_mask) for sample in samples) else " and masked out of the loss"
            self._once("truncated", f"{step}: every sample was truncated{masked}. Raise rollout.max_new_tokens.")
        if self.exact and metrics["logprob_gap/max"] != 0:
            self._once(
                "gap",
                f"{step}: generator and trainer differ by {metrics['logprob_gap/max']:.1e} on exact kernels. "
                "This model does arithmetic that they do not cover, so the run is not reproducible bit for bit.",
            )
        for name in samples[0].rewards:
            if metrics.get(f"rewards/{name}/timeouts"):
                self._once(
                    f"timeout {name}", f"{step}: the reward {name!r} timed out, and scored None. See its `timeout`."
                )
            if state.step <= CONSTANT_STEPS:
                self.scores[name] |= {sample.rewards[name] for sample in samples}
            if state.step == CONSTANT_STEPS and len(self.scores[name]) == 1:
                logger.warning(
                    f"The reward {name!r} has been {samples[0].rewards[name]} for every sample of {CONSTANT_STEPS} "
                    "steps, so it teaches nothing. Look at what it is given with `tandem check`."
                )

    def _once(self, kind: str, message: str) -> None:
        if kind not in self.said:
            self.said.add(kind)
            logger.warning(message)
