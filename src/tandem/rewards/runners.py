"""The places where a reward scores a batch: this process, or workers with a deadline."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tandem.rewards.batch import ScoringBatch
from tandem.rewards.builtin import JUDGES, POOL_KEYWORD, READ_CONCLUSIONS
from tandem.rewards.calls import Pending, call_function
from tandem.rewards.outcome import Outcome
from tandem.rewards.seeding import seeded
from tandem.rewards.signature import Signature
from tandem.rewards.text import THINKING_CLOSES
from tandem.rewards.workers.pool import RewardPool

logger = logging.getLogger(__name__)


class Runner(Protocol):
    """Runs one reward."""

    signature: Signature

    def score(self, batch: ScoringBatch) -> Pending:
        """Score the batch. An async function only gets ready to, so that several can run together."""

    def close(self) -> None:
        """End the processes that it started."""


class InProcess:
    """Runs a callable from Python in this process, with no deadline."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = Signature.of(function)

    def score(self, batch: ScoringBatch) -> Pending:
        with seeded(batch.seed):
            return call_function(self.function, batch.as_call(self.signature, batch.live_objects(self.signature)))

    def close(self) -> None:
        pass


class BuiltinRunner:
    """Runs a built-in reward in this process, and owns the workers of one that can hang."""

    def __init__(self, function: partial[Any]) -> None:
        self.function = function
        self.signature = Signature.of(function)
        self.pool = RewardPool(JUDGES[function.func]) if function.func in JUDGES else None

    def score(self, batch: ScoringBatch) -> Pending:
        call = batch.as_call(self.signature, {POOL_KEYWORD: self.pool})
        if self.function.func in READ_CONCLUSIONS:
            for index, sample in enumerate(batch.items):
                if sample.starts_in_thinking and not THINKING_CLOSES.search(sample.text):
                    call.keywords["completions"][index] = f"<think>{sample.text}"
        return call_function(self.function, call)

    def close(self) -> None:
        if self.pool:
            self.pool.close()


class InWorkers:
    """Runs a function from a file or a module in worker processes, under a deadline."""

    def __init__(self, target: str, args: dict[str, Any], timeout: float) -> None:
        self._pool = RewardPool(target)
        self._args = args
        self._timeout = timeout
        self._has_warned = False
        signature = self._pool.signature()
        self.signature = replace(
            signature,
            required=tuple(name for name in signature.required if name not in args),
            bound=signature.bound + tuple(args),
        )

    def score(self, batch: ScoringBatch) -> Pending:
        return self._call([batch], self._timeout)[0] or self._score_after_timeout(batch)

    def close(self) -> None:
        self._pool.close()

    def _call(self, batches: list[ScoringBatch], timeout: float) -> list[Outcome | None]:
        return self._pool.map([batch.as_call(self.signature, self._args) for batch in batches], timeout)

    def _score_after_timeout(self, batch: ScoringBatch) -> Outcome:
        """Find the completions that hang by trying each alone, then score all the others in one call.

        What a completion scores alone is never used, because a function may compare completions with each other.
        """
        singles = [batch.select([index]) for index in range(len(batch))] if len(batch) > 1 else []
        seconds = {index: alone.seconds for index, alone in enumerate(self._call(singles, self._timeout)) if alone}
        rest = None
        if seconds:
            (rest,) = self._call([batch.select(seconds)], self._timeout + 2 * sum(seconds.values()))
        outcome = _spread_over(len(batch), rest, list(seconds)) if rest else _spread_over(len(batch), Outcome(), [])
        if len(seconds) == len(batch):
            outcome.counts["batch_timeouts"] = 1
            self._warn_of_slow_batch()
        return outcome

    def _warn_of_slow_batch(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s took longer than its timeout of %g seconds for a batch, though no completion hangs alone. The "
                "batch was tried again in a new worker, without any state that the function held. Raise its `timeout` "
                "under [[rewards]].",
                self._pool.target,
                self._timeout,
            )


def _spread_over(count: int, part: Outcome, indices: list[int]) -> Outcome:
    """The outcome of `count` completions from that of some of them. The others timed out."""
    if failure := part.failure:
        index = None if failure.index is None else indices[failure.index]
        detail = f"{failure.detail}\nThe whole batch had timed out, and this call held {len(indices)} of {count}."
        return Outcome(failure=replace(failure, index=index, detail=detail, mark=None))

    counts = part.counts | {"timeouts": part.counts.get("timeouts", 0) + count - len(indices)}
    return replace(part.spread(indices, count), counts=counts)
