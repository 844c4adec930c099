"""Scores groups of samples with all the rewards of a run."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from tandem.config.model import ModelConfig
from tandem.config.rewards import RewardConfig
from tandem.errors import InputError, did_you_mean
from tandem.rewards.batch import ENVIRONMENTS, ScoringBatch
from tandem.rewards.calls import AsyncCalls
from tandem.rewards.datacheck import CheckedData, check_data
from tandem.rewards.model import RewardModel
from tandem.rewards.outcome import Outcome, RewardFailure
from tandem.rewards.resolve import Reward, resolve
from tandem.rewards.runners import Runner
from tandem.rewards.seeding import seeded
from tandem.system import status
from tandem.system.event_loop import EventLoopThread
from tandem.types import Group, TrainerState, keyed_seed, samples_of

__all__ = ["Reward", "Scorer", "Scores"]

# Metrics that `log_metric` must not overwrite.
TANDEMS_OWN = re.compile(
    r"step|epoch|loss|kl|entropy|grad_norm|learning_rate|step_time|num_tokens|tokens_processed|resampled_groups"
    r"|reward(_std|_before_resampling)?|frac_reward_(zero_std|none)|cispo_clip_ratio|rewards/.*/(mean|std|timeouts)"
    r"|(completions|clip_ratio|logprob_gap|time|eval)/.*|engine/(passes|preemptions)|episodes/(turns|fork_rate|failed)"
    r"|tools/(call_frequency|failure_frequency|timeouts)|pass@\d+|vespo/phi_seq_mean|sources/.*/(prompts|reward)"
    r"|policy_loss|entropy_coef"
)


@dataclass
class Scores:
    """The metrics of one round of scoring. The scores themselves are written to the samples."""

    means: dict[str, float] = field(default_factory=dict)  # what rewards logged
    counts: dict[str, float] = field(default_factory=dict)  # time-outs and the like, which add up over rounds


@dataclass(frozen=True)
class _Entry:
    name: str
    weight: float
    runner: Runner
    sources: Sequence[str] | None

    def scores(self, source: str) -> bool:
        return self.sources is None or source in self.sources


class Scorer:
    """Holds the rewards of a run, and sums their weighted scores for each sample."""

    @status.doing("loading the rewards")
    def __init__(
        self, rewards: Sequence[RewardConfig | Reward], chat_template_args: dict[str, Any] | None = None
    ) -> None:
        """Load the functions, but no model yet. Reward models render chats with `chat_template_args`."""
        self._entries: list[_Entry] = []
        self._async_calls = AsyncCalls()
        try:
            for position, reward in enumerate(rewards):
                if not math.isfinite(reward.weight):
                    raise InputError(f"rewards.{position}.weight: must be a finite number, not {reward.weight}.")
                name, runner = resolve(reward, f"rewards.{position}", chat_template_args or {})
                name = _distinct(reward.name or name, self.names)
                sources = [reward.sources] if isinstance(reward.sources, str) else reward.sources
                self._entries.append(_Entry(name, float(reward.weight), runner, sources))
        except BaseException:
            self.close()
            raise

    @property
    def names(self) -> list[str]:
        """The rewards' names in metrics."""
        return [entry.name for entry in self._entries]

    @property
    def weights(self) -> dict[str, float]:
        """Each reward's factor in the total, by name."""
        return {entry.name: entry.weight for entry in self._entries}

    def share_loop(self, loop: EventLoopThread) -> None:
        """Run the async rewards on the event loop of the user's other code."""
        self._async_calls.shared_loop = loop

    def compute_like(self, policy: ModelConfig) -> None:
        """Have reward models on a GPU compute in the type that the policy does."""
        for entry in self._entries:
            if isinstance(entry.runner, RewardModel):
                entry.runner.compute_like(policy)

    @property
    def asks_for_environments(self) -> bool:
        """Whether a reward names the keyword `environments`."""
        return any(ENVIRONMENTS in entry.runner.signature.names for entry in self._entries)

    def names_for(self, source: str) -> list[str]:
        """The names of the rewards that score the rows of a source."""
        return [entry.name for entry in self._entries if entry.scores(source)]

    def check_sources(self, known: Collection[str]) -> None:
        """Raise InputError if a reward is for a source that is not among those known."""
        for position, entry in enumerate(self._entries):
            for source in entry.sources or ():
                if source not in known:
                    listed = f" The names are {', '.join(known)}." if known else " Give the data as a list of sources."
                    hint = did_you_mean(source, known) or listed
                    raise InputError(f"rewards.{position}.sources: no source of data is named {source!r}.{hint}")

    def check_data(self, rows: CheckedData, also_supplied: Collection[str] | None = (), source: str = "") -> None:
        """Raise InputError if a reward needs a column that is missing, and warn of unreadable gold answers.

        `also_supplied` are keywords that come from elsewhere; None if those are not known beforehand.
        """
        for entry in self._entries:
            try:
                if entry.scores(source):
                    check_data(entry.name, entry.runner, rows, also_supplied)
            except InputError as error:
                if not source:
                    raise
                fix = "If the reward is not meant for it, name the others in the reward's `sources`."
                raise InputError(f"{error}\nThat is in the source {source!r}. {fix}") from None

    def score(self, groups: list[Group], state: TrainerState, seed: int = 0) -> Scores:
        """Fill in each sample's `rewards`, `reward` and `extras`. `seed` decides what rewards draw at random.

        The rewards that an agent or an environment has given already are added with the weight 1.
        """
        items = [sample for sample in samples_of(groups) if not sample.skipped]
        if not items:
            return Scores()
        columns = list({name: None for sample in items for name in sample.prompt.columns})
        sources = [sample.prompt.source_name for sample in items]
        chosen = [[index for index, name in enumerate(sources) if entry.scores(name)] for entry in self._entries]
        batches = [
            ScoringBatch(items, columns, state, keyed_seed(seed, position)).select(indices)
            for position, indices in enumerate(chosen)
        ]
        pending = [
            entry.runner.score(batch) if batch else Outcome()
            for entry, batch in zip(self._entries, batches, strict=True)
        ]
        with seeded(seed) if any(map(callable, pending)) else nullcontext():  # the async ones, which run together
            results = list(zip(self._entries, self._async_calls.finish(pending), strict=True))
        for (entry, outcome), batch in zip(results, batches, strict=True):
            if outcome.failure:
                raise InputError(self._explain(entry, outcome.failure, batch))
        results = [
            (entry, outcome.spread(indices, len(items)))
            for (entry, outcome), indices in zip(results, chosen, strict=True)
        ]
        for index, sample in enumerate(items):
            given = sample.rewards
            sample.rewards = {entry.name: outcome.scores[index] for entry, outcome in results}
            terms = [entry.weight * score for entry, outcome in results if (score := outcome.scores[index]) is not None]
            sample.reward = math.fsum(terms) if terms else None
            for name, value in given.items():
                sample.rewards[f"{name}_episode" if name in sample.rewards else name] = value
                sample.reward = (sample.reward or 0.0) + (value or 0.0)
            own = [outcome for entry, outcome in results if entry.scores(sources[index])]
            sample.extras = {name: values[index] for outcome in own for name, values in outcome.extras.items()}
        return _metrics(results)

    def close(self) -> None:
        """End the workers and the event loop that this scorer started."""
        for entry in self._entries:
            entry.runner.close()
        self._async_calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _explain(self, entry: _Entry, failure: RewardFailure, batch: ScoringBatch) -> str:
        index = failure.index
        if failure.mark and (found := self._find_culprit(entry.runner, failure, batch)):
            index, failure = found
        if index is None:
            place = f"on the batch that starts with {batch.where(0)}"
        else:
            place = f"on {batch.where(index)}, for the completion {batch.items[index].text!r:.100}"
        return f"The reward {entry.name!r} {failure.what} {place}.\n{failure.detail}"

    def _find_culprit(
        self, runner: Runner, failure: RewardFailure, batch: ScoringBatch
    ) -> tuple[int, RewardFailure] | None:
        """Halve the batch until one completion fails in the same way alone. None if it takes several, or luck."""
        suspects = range(len(batch))
        while len(suspects) > 1:
            middle = len(suspects) // 2
            for half in (suspects[:middle], suspects[middle:]):
                (again,) = self._async_calls.finish([runner.score(batch.select(half))])
                if again.failure and again.failure.mark == failure.mark:
                    suspects = half
                    failure = again.failure
                    break
            else:
                return None
        return suspects[0], failure


def _distinct(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _metrics(results: list[tuple[_Entry, Outcome]]) -> Scores:
    counts: dict[str, float] = {}
    logged: dict[str, list[float]] = defaultdict(list)
    for entry, outcome in results:
        for key, number in ({"timeouts": 0} | outcome.counts).items():
            counts[f"rewards/{entry.name}/{key}"] = float(number)
        for name, value in outcome.metrics:
            logged[f"logged/{name}" if TANDEMS_OWN.fullmatch(name) else name].append(value)
    return Scores({name: fmean(values) for name, values in logged.items()}, counts)
