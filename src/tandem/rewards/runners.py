"""Runs a reward in this process or in workers with a deadline, and finds the completions behind a failed call."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tandem.rewards.batch import ScoringBatch
from tandem.rewards.calls import Pending, call_function, finish
from tandem.rewards.outcome import TIMED_OUT, Missing, Outcome, RewardFailure
from tandem.rewards.signature import Signature
from tandem.rewards.workers.pool import RewardPool
from tandem.system.seeding import seeded

TRIAL_COMPLETIONS = 16  # if this many completions, picked at random, all get no score, the reward is down


class InProcess:
    """Runs a callable in this process, with no deadline."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = Signature.of(function)

    def start(self, batches: list[ScoringBatch], extra_seconds: float = 0.0) -> list[Pending]:
        """Call the function on each batch. An async one is only prepared, so that `finish` can run several together."""
        pending = []
        for batch in batches:
            with seeded(batch.seed):
                call = batch.as_call(self.signature, batch.live_objects(self.signature))
                pending.append(call_function(self.function, call))
        return pending


class InWorkers:
    """Runs a function from a file or a module in worker processes, under a deadline."""

    def __init__(self, pool: RewardPool, args: dict[str, Any], timeout: float) -> None:
        self._pool = pool
        self._args = args
        self._timeout = timeout
        signature = pool.signature()
        required = tuple(name for name in signature.required if name not in args)
        self.signature = replace(signature, required=required, bound=(*signature.bound, *args))

    def start(self, batches: list[ScoringBatch], extra_seconds: float = 0.0) -> list[Pending]:
        """Call it on each batch."""
        calls = [batch.as_call(self.signature, self._args) for batch in batches]
        return list(self._pool.map(calls, self._timeout + extra_seconds))


Runner = InProcess | InWorkers


def score_the_rest(runner: Runner, batch: ScoringBatch, whole: Outcome) -> Outcome:
    """After a call that timed out or raised Skip, find the completions that do so alone, and score all the others.

    What a completion scores alone is never used, because a function may compare completions with each other.
    """
    alone = _try_alone(runner, batch) if len(batch) > 1 else {0: whole}
    if len(alone) < len(batch):
        return Outcome([Missing(f"{whole.missing and whole.missing.why} for every completion tried")] * len(batch))
    fine = [index for index in range(len(batch)) if not alone[index].missing]
    extra_seconds = 2 * sum(alone[index].seconds for index in fine)
    (rest,) = finish(runner.start([batch.select(fine)], extra_seconds)) if fine else [Outcome()]
    if rest.failure and rest.failure.index is not None:
        rest.failure.index = fine[rest.failure.index]
    if rest.failure or rest.error:
        return rest
    if rest.missing:
        rest = Outcome([Missing(f"{rest.missing.why} for the batch, but not for this completion alone")] * len(fine))
    if whole.missing == TIMED_OUT and len(fine) == len(batch):
        rest.counts["batch_timeouts"] = 1

    def spread(values: list[Any], others: list[Any]) -> list[Any]:
        by_index = dict(zip(fine, values, strict=True))
        return [by_index.get(index, other) for index, other in enumerate(others)]

    rest.is_down = not fine
    rest.scores = spread(rest.scores, [alone[index].missing for index in range(len(batch))])
    rest.extras = {column: spread(values, [None] * len(batch)) for column, values in rest.extras.items()}
    return rest


def find_culprit(runner: Runner, batch: ScoringBatch, failure: RewardFailure) -> RewardFailure:
    """Find the first completion that causes the same exception or crash alone, and add its index to the failure."""
    for index in range(len(batch)) if failure.mark else ():
        (alone,) = finish(runner.start([batch.select([index])]))
        if alone.failure and alone.failure.mark == failure.mark:
            return replace(alone.failure, index=index)
    return failure


def _try_alone(runner: Runner, batch: ScoringBatch) -> dict[int, Outcome]:
    # Neighbours tend to hang together, and a run of them must not pass for a reward that is down.
    order = random.Random(0).sample(range(len(batch)), len(batch))
    alone: dict[int, Outcome] = {}
    for indices in (order[:TRIAL_COMPLETIONS], order[TRIAL_COMPLETIONS:]):
        alone |= zip(indices, finish(runner.start([batch.select([index]) for index in indices])), strict=True)
        if all(outcome.missing for outcome in alone.values()):
            break
    return alone
