"""What a batch's episodes leave besides their turns: their own rewards, their metrics and their failures."""

import logging
import sysconfig
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.config.rewards import Fallback
from tandem.errors import InputError, Skip, TandemError
from tandem.rollout.agents.trajectory import EpisodeOver
from tandem.types import Episode, Metrics

logger = logging.getLogger(__name__)

MOST_FAILURES = 0.5  # of a batch's episodes; beyond that it is no accident
NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))


@dataclass
class Outcome:
    """How one episode went."""

    rewards: dict[str, float | None] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    environment: Any = None
    error: BaseException | None = None
    has_asked: bool = False  # an error that comes before the first call of the model is not the model's fault


class Notices:
    """Warns of the first error of each kind."""

    def __init__(self) -> None:
        self._given: set[tuple[type, str]] = set()

    def warn(self, what: str, error: BaseException) -> None:
        """Say `what` has happened, and describe the error."""
        if (type(error), what) not in self._given:
            self._given.add((type(error), what))
            logger.warning(f"{what}: {described(error)}")


def settle(played: list[tuple[Episode, Outcome]], on_failure: Fallback, notices: Notices) -> TandemError | None:
    """Give each episode its own rewards, or mark it as failed or skipped. Returns an error if too many have failed."""
    gives_rewards = any(value is not None for _, outcome in played for value in outcome.rewards.values())
    failures = []
    for episode, outcome in played:
        episode.environment, episode.tool_calls = outcome.environment, outcome.tool_calls
        error = outcome.error
        if error is None or (isinstance(error, EpisodeOver) and not gives_rewards):  # it has missed no reward
            episode.rewards = {name: value for name, value in outcome.rewards.items() if value is not None}
        elif skip := _skip_in(error):
            episode.skipped = str(skip) or "Skip"
            notices.warn("An episode is left out of the baseline and the loss", skip)
        else:
            episode.failure = f"{type(error).__name__}: {error}"
            episode.skipped = None if outcome.has_asked else episode.failure
            failures.append(error)

    are_expected = not isinstance(on_failure, str) and len(failures) < len(played)
    if len(failures) > MOST_FAILURES * len(played) and not are_expected:
        kind = InputError if isinstance(failures[0], InputError) else TandemError
        advice = "\nIf the model is to blame, set rollout.on_failure to a number." * (len(failures) < len(played))
        return kind(f"{len(failures)} of {len(played)} episodes failed. The first: {described(failures[0])}{advice}")
    for error in failures:
        notices.warn("An episode failed; episodes/failed counts them, and rollout.on_failure scores them", error)
    return None


def tool_metrics(outcomes: list[Outcome]) -> Metrics:
    """Count the tool calls, under TRL's names."""
    statuses = Counter(call["status"] for outcome in outcomes for call in outcome.tool_calls)
    return {
        "tools/call_frequency": statuses.total() / len(outcomes),
        "tools/failure_frequency": (statuses.total() - statuses["ok"]) / max(1, statuses.total()),
        "tools/timeouts": statuses["timeout"],
    }


def described(error: BaseException) -> str:
    """Describe an error, with the last place in the user's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(NOT_THE_USERS)]
    own = [frame for frame in own if "site-packages" not in frame.filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error!s:.700}{place}"


def _skip_in(error: BaseException | None) -> Skip | None:
    """Find a `Skip`, also where a task group or a framework has wrapped it."""
    if error is None or isinstance(error, Skip):
        return error
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return next(filter(None, map(_skip_in, inner)), None)
