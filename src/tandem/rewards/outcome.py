"""What one call of a reward function gave, checked and reduced to plain data."""

import math
import reprlib
import sysconfig
import traceback
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent), "<frozen")


@dataclass
class RewardFailure:
    """Why a call gave no scores."""

    what: str  # completes "The reward 'name' ..."
    detail: str = ""
    index: int | None = None  # the completion at fault, where the result shows it
    mark: str | None = None  # of an exception or crash; equal for the same fault, so that its row can be searched for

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
    """The scores of one call and what it logged, or why it failed."""

    scores: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # logged as rewards/NAME/KEY
    seconds: float = 0.0  # measured for calls in workers
    failure: RewardFailure | None = None

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Record one value for each completion. Rewards get this as their keyword `log_extra`."""
        self.extras.setdefault(str(column), []).extend(_plain(value) for value in values)

    def spread(self, indices: list[int], count: int) -> Self:
        """The outcome for `count` completions, of which this call had those at `indices`. The others get None."""

        def placed(values: list[Any]) -> list[Any]:
            by_index = dict(zip(indices, values, strict=True))
            return [by_index.get(index) for index in range(count)]

        extras = {column: placed(values) for column, values in self.extras.items()}
        return replace(self, scores=placed(self.scores), extras=extras)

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
                self.scores.append(_score(value))
            except (TypeError, ValueError, OverflowError):
                advice = f"{expected} Numbers must be finite; None means that the reward does not apply."
                self.failure = RewardFailure(f"returned {reprlib.repr(value)}", advice, index)
                return
        for column, logged in self.extras.items():
            if len(logged) != count:
                advice = f"It must log {count}: one for each completion."
                self.failure = RewardFailure(f"passed a list of {len(logged)} to log_extra({column!r})", advice)


@dataclass(frozen=True)
class MetricLog:
    """The keyword `log_metric` of a reward. Built-in rewards also count through it, wherever they are called from."""

    outcome: Outcome

    def __call__(self, name: str, value: float) -> None:
        if math.isfinite(value):  # the mean of nothing is often logged as NaN
            self.outcome.metrics.append((str(name), float(value)))

    def count(self, key: str, number: int) -> None:
        """Add to the count `rewards/NAME/key`, under the name that the run gives the reward."""
        self.outcome.counts[key] = self.outcome.counts.get(key, 0) + number


def _score(value: Any) -> float | None:
    if value is None:
        return None
    if hasattr(value, "reshape") and math.prod(value.shape) == 1:
        value = value.item()
    if not math.isfinite(value):  # unlike float(), this refuses "1.0"
        raise ValueError
    return float(value)


def _plain(value: Any) -> Any:
    """The value in a form that can cross a pipe and be written as JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) is float and math.isfinite(value):
        return value
    return value if value is None or type(value) in (bool, int, str) else str(value)
