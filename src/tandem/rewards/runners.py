"""The two places where a reward scores a batch: this process, or workers with a deadline."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from tandem.rewards.batch import Batch
from tandem.rewards.local import Local
from tandem.rewards.outcome import Outcome
from tandem.rewards.pool import Pool
from tandem.rewards.signature import Signature


class Runner(Protocol):
    signature: Signature

    def start(self, batch: Batch) -> Callable[[], Outcome]:
        """Begin to score the batch, and return what waits for the outcome."""

    def close(self) -> None: ...


class InProcess:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._local = Local(function)
        self.signature = self._local.signature

    def start(self, batch: Batch) -> Callable[[], Outcome]:
        return self._local.start(batch.keywords(self.signature), len(batch))

    def close(self) -> None:
        self._local.close()


class InWorkers:
    def __init__(self, target: str, args: dict[str, Any], timeout: float) -> None:
        self._pool, self._args, self._timeout = Pool(target), args, timeout
        signature = self._pool.signature()
        self.signature = replace(
            signature,
            required=tuple(name for name in signature.required if name not in args),
            bound=signature.bound + tuple(args),
        )

    def start(self, batch: Batch) -> Callable[[], Outcome]:
        return lambda: self._call([batch])[0] or self._rescue(batch)

    def close(self) -> None:
        self._pool.close()

    def _call(self, batches: list[Batch]) -> list[Outcome | None]:
        calls = [batch.keywords(self.signature) | self._args for batch in batches]
        return self._pool.map(calls, self._timeout, len(batches[0]))

    def _rescue(self, batch: Batch) -> Outcome:
        """After a time-out, try the completions one by one, so that only those that hang lose their score."""
        singles = self._call([batch.select([index]) for index in range(len(batch))]) if len(batch) > 1 else []
        alone = {index: outcome for index, outcome in enumerate(singles) if outcome}
        parts = [([index], outcome) for index, outcome in alone.items()]
        # A function may compare completions with each other, so the rest are scored together where time allows.
        fits = len(alone) > 1 and sum(outcome.seconds for outcome in alone.values()) < self._timeout
        if fits and (together := self._call([batch.select(alone)])[0]):
            parts = [(list(alone), together)]
        return _merge(parts, len(batch))


def _merge(parts: list[tuple[list[int], Outcome]], count: int) -> Outcome:
    """One outcome from those of some of the completions. The others timed out."""
    whole = Outcome(scores=[None] * count, timeouts=count - sum(len(indices) for indices, _ in parts))
    for indices, part in parts:
        if failure := part.failure:
            index = indices[failure.index or 0] if len(indices) == 1 or failure.index is not None else None
            detail = f"{failure.detail}\nThe whole batch had timed out, so this call held {len(indices)} of {count}."
            return Outcome(failure=replace(failure, index=index, detail=detail, mark=None))
        whole.metrics += part.metrics
        for position, index in enumerate(indices):
            whole.scores[index] = part.scores[position]
            for column, values in part.extras.items():
                whole.extras.setdefault(column, [None] * count)[index] = values[position]
    return whole
