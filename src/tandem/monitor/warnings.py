"""Says, once each, when a run goes on without learning, and which setting to change."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import fmean, median

from tandem.model.gap import GAP_LIMITS
from tandem.monitor.callback import Callback
from tandem.monitor.reading import gap_of
from tandem.types import Episode, Group, Metrics, TrainerState, samples_of

logger = logging.getLogger(__name__)

# A warning comes once, so one unlucky batch must not use it up. Each looks at this many steps.
BATCH_STEPS = 3
TREND_STEPS = 5
CONSTANT_STEPS = 10
ENTROPY_SHARE = 0.1  # it has collapsed below this share of its start,
ENTROPY_FLOOR = 0.01  # or below this many nats
GAP_GROWTH = 4

Findings = Iterator[tuple[str, str]]  # a kind of warning, and its text


class Trend:
    """The first and the latest values of a metric."""

    def __init__(self) -> None:
        self.first: list[float] = []
        self.latest: deque[float] = deque(maxlen=TREND_STEPS)

    def add(self, value: float | None) -> None:
        """Take the next value, if there is one."""
        if value is not None:
            self.latest.append(value)
            if len(self.first) < TREND_STEPS:
                self.first.append(value)


class Warnings(Callback):
    """Watches the metrics, and logs a warning the first time that each kind of trouble shows."""

    def __init__(self, exact: bool, dtype: str = "float32", history: Iterable[Metrics] = ()) -> None:
        """`exact` says that generator and trainer should agree bit for bit. `history` is a resumed run's metrics."""
        self.exact = exact
        self.gap_limit = GAP_LIMITS[dtype]
        self.said: set[str] = set()
        self.lines: deque[Metrics] = deque(maxlen=CONSTANT_STEPS)
        self.entropy = Trend()
        self.gap = Trend()
        for line in history:
            if "reward" in line:
                self._remember(line)

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        self._remember(metrics)
        samples = samples_of(groups)
        findings = [
            *self._about_batches(self._window(BATCH_STEPS, state), samples),
            *self._about_rewards(self._window(CONSTANT_STEPS, state), samples),
            *self._about_entropy(),
            *self._about_gap(gap_of(metrics)),
        ]
        for kind, message in findings:
            if kind not in self.said:
                self.said.add(kind)
                logger.warning(f"Step {state.step}: {message}")

    def _remember(self, line: Metrics) -> None:
        self.lines.append(line)
        self.entropy.add(line.get("entropy"))
        self.gap.add(gap_of(line))

    def _window(self, steps: int, state: TrainerState) -> list[Metrics]:
        """Return the latest `steps` lines, or none until there are enough. A shorter run is judged whole."""
        steps = min(steps, state.total_steps or steps)
        return list(self.lines)[-steps:] if len(self.lines) >= steps else []

    def _about_batches(self, lines: list[Metrics], samples: list[Episode]) -> Findings:
        if not lines:
            return
        rows = [row for sample in samples for row in sample.rows]
        has_other_signal = any(any(row.advantages) for row in rows)  # a teacher's, or that of single turns
        if all(line["frac_reward_zero_std"] == 1 for line in lines) and not has_other_signal:
            yield (
                "signal",
                f"no group has differing rewards in {_last(lines)}, so the model learns nothing. If it always fails, "
                "give partial credit or easier prompts; if it always succeeds, harder ones. Or raise "
                "rollout.group_size or rollout.resample_rounds. The files in rollouts/ have the scored samples.",
            )
        if (share := fmean(line["completions/clipped_ratio"] for line in lines)) > 0.5:
            masked = "" if all(any(row.loss_mask) for row in rows) else " and masked out of the loss"
            yield (
                "truncated",
                f"most samples are truncated{masked} ({share:.0%} in {_last(lines)}), so their answers are cut off. "
                "Raise rollout.max_new_tokens, unless brevity is the aim.",
            )

    def _about_rewards(self, lines: list[Metrics], samples: list[Episode]) -> Findings:
        for name in samples[0].rewards:
            if self.lines[-1].get(f"rewards/{name}/timeouts"):
                yield (
                    f"timeout {name}",
                    f"the reward {name!r} timed out, which its `on_timeout` scores as the worst by default. If those "
                    "samples were only slow, raise its `timeout` under [[rewards]].",
                )
            means = {line.get(f"rewards/{name}/mean", "absent") for line in lines}
            if len(means) == 1 and not any(line.get(f"rewards/{name}/std") for line in lines):
                yield (
                    f"constant {name}",
                    f"the reward {name!r} has been {means.pop()} for every sample of {_last(lines)}. A constant "
                    "teaches nothing. Unless the model has mastered it, look at its samples in rollouts/, and "
                    "mend its `function` or `args`.",
                )

    def _about_entropy(self) -> Findings:
        if len(self.entropy.latest) < TREND_STEPS:
            return
        start = fmean(self.entropy.first)
        now = fmean(self.entropy.latest)
        if start > 0 and now < max(start * ENTROPY_SHARE, ENTROPY_FLOOR):
            yield (
                "entropy",
                f"entropy has collapsed to {now:.2g} a token, from {start:.2g} at the start, so the samples of a "
                "group are nearly alike. Unless the task is solved, lower optimizer.lr, or raise rollout.temperature, "
                "algorithm.epsilon_high or algorithm.beta.",
            )

    def _about_gap(self, gap: float | None) -> Findings:
        if gap is None:
            return
        if gap > self.gap_limit:
            yield (
                "large gap",
                f"generator and trainer differ by {gap:.2g} in a token's log-probability, and rounding explains at "
                f"most {self.gap_limit:g}. The samples may not come from the model that is being trained. Compare the "
                'two with `tandem check`, and try generator.engine = "builtin" or model.kernels = "stock".',
            )
        elif self.exact and gap:
            yield (
                "inexact",
                f"generator and trainer differ by {gap:.1e} on exact kernels. This model does arithmetic that they do "
                'not cover, so the run is not reproducible bit for bit. model.kernels = "stock" corrects for the gap.',
            )
        start = median(self.gap.first)
        now = median(self.gap.latest)
        if len(self.gap.latest) == TREND_STEPS and now > max(start * GAP_GROWTH, self.gap_limit / 10):
            yield (
                "growing gap",
                f"the gap between generator and trainer is growing: {now:.2g}, from {start:.2g} at the start. That "
                'often comes before a collapse. Lower optimizer.lr, set model.dtype = "float32", or use '
                'generator.engine = "builtin" with model.kernels = "exact".',
            )


def _last(lines: list[Metrics]) -> str:
    return "this step" if len(lines) == 1 else f"the last {len(lines)} steps"
