"""What one call of a reward function gave, checked and reduced to plain data."""

import math
import reprlib
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent), "<frozen")


@dataclass(frozen=True)
class Missing:
    """Stands for a score that the reward should have given. None, in contrast, means that it does not apply."""

    why: str


TIMED_OUT = Missing("timed out")  # the model's fault; any other missing score is not, and skips its sample
Score = float | Missing | None


@dataclass
class RewardFailure:
    """A mistake in the reward, which stops the run."""

    what: str  # completes "The reward 'name' ..."
    detail: str = ""
    index: int | None = None  # the completion at fault, where that is known
    mark: str | None = None  # identifies an exception or a crash, so that the row that causes it can be searched for

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an exception by the user's own lines of its traceback."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)] or frames[-1:]
        lines = traceback.format_list(own[-5:]) + traceback.format_exception_only(error)
        kind = type(error).__name__
        return cls(f"raised {kind}", "".join(lines).rstrip(), mark=f"{kind} {own[-1].filename}:{own[-1].lineno}")


@dataclass
class Outcome:
    """The scores of one call and what it logged, or why there are none."""

    scores: list[Score] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # logged as rewards/NAME/KEY
    reported: list[Score] = field(default_factory=list)  # by the built-in rewards that ran during the call
    seconds: float = 0.0  # measured for calls in workers
    is_down: bool = False  # no call of the function gave scores, not even on a single completion

    # A call without scores has one of these.
    missing: Missing | None = None  # it timed out, or raised Skip
    failure: RewardFailure | None = None
    error: Exception | None = None  # one of Tandem's own, which no row is to blame for

    def log_metric(self, name: str, value: float) -> None:
        """Record a metric. Rewards get this as their keyword `log_metric`."""
        if math.isfinite(value):  # the mean of nothing is often logged as NaN
            self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Record one value for each completion. Rewards get this as their keyword `log_extra`."""
        self.extras.setdefault(str(column), []).extend(_plain(value) for value in values)

    def accept(self, result: Any, count: int) -> None:
        """Take the function's result as the scores of `count` completions, or record why it cannot be."""
        expected = f"It must return a list of {count}: one number or None for each completion."
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
            self.failure = RewardFailure(f"returned {reprlib.repr(result)}", expected)
            return
        values = list(values)
        if len(values) != count:
            self.failure = RewardFailure(f"returned a list of {len(values)}", expected)
            return
        for index, value in enumerate(values):
            try:
                score = _score(value)
            except (TypeError, ValueError, OverflowError):
                advice = f"{expected} Numbers must be finite; None means that the reward does not apply."
                self.failure = RewardFailure(f"returned {reprlib.repr(value)}", advice, index)
                return
            missing = self._reported_as_missing(index, count)
            self.scores.append(missing if score is None or (score == 0 and missing == TIMED_OUT) else score)
        for column, logged in self.extras.items():
            if len(logged) != count:
                advice = f"It must log {count}: one for each completion."
                self.failure = RewardFailure(f"passed a list of {len(logged)} to log_extra({column!r})", advice)

    def _reported_as_missing(self, index: int, count: int) -> Missing | None:
        """Return why a built-in had no score for this completion, if the built-ins were called on the whole batch."""
        reports = [] if len(self.reported) % count else self.reported[index::count]
        return next((report for report in reports if isinstance(report, Missing)), None)


def _score(value: Any) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, list) and len(value) == 1:  # a row of a column, such as a model's logits
        value = value[0]
    if value is None or math.isnan(value):  # unlike float(), this refuses "1.0"
        return None
    if math.isinf(value):
        raise ValueError
    return float(value)


def _plain(value: Any) -> Any:
    """Convert a value to a form that can cross a pipe and be written as JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) is float and math.isfinite(value):
        return value
    return value if value is None or type(value) in (bool, int, str) else str(value)
