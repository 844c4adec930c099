"""Scores groups of samples with all the rewards of a run."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

from tandem.config.model import ModelConfig
from tandem.config.rewards import Fallback, RewardConfig
from tandem.errors import InputError, TandemError, did_you_mean
from tandem.rewards import exact_match, math_answer, python_tests
from tandem.rewards.batch import ENVIRONMENTS, ScoringBatch
from tandem.rewards.calls import finish
from tandem.rewards.datacheck import CheckedData, check_data
from tandem.rewards.model import RewardModel
from tandem.rewards.outcome import TIMED_OUT, Missing, Outcome, Score
from tandem.rewards.resolve import LoadedReward, Reward, load_reward
from tandem.rewards.runners import InProcess, find_culprit, score_the_rest
from tandem.rewards.totals import add_up
from tandem.system import status
from tandem.system.seeding import seeded
from tandem.types import Episode, Group, TrainerState, keyed_seed, samples_of

__all__ = ["Reward", "Scorer", "Scores", "logged_means"]

MAX_FAILED_BATCHES = 3  # in a row, each without a score; the judge has an option for it
READ_CONCLUSIONS = (math_answer, exact_match, python_tests)
# Metrics that `log_metric` must not overwrite.
TANDEMS_OWN = re.compile(
    r"step|epoch|loss|kl|entropy|grad_norm|learning_rate|step_time|num_tokens|tokens_processed|resampled_groups"
    r"|reward(_std|_before_resampling)?|frac_reward_(zero_std|none)|cispo_clip_ratio|rewards/.*/(mean|std|timeouts)"
    r"|rewards/.*/skipped|teacher/kl|kind|position|updates|weights_checksum"
    r"|(completions|clip_ratio|logprob_gap|time|eval)/.*|engine/(passes|preemptions)|episodes/(turns|fork_rate|failed)"
    r"|tools/(call_frequency|failure_frequency|timeouts)|pass@\d+|vespo/phi_seq_mean|sources/.*/(prompts|reward)"
    r"|policy_loss|entropy_coef"
)

logger = logging.getLogger(__name__)


@dataclass
class Scores:
    """The metrics of one round of scoring. The scores themselves are written to the samples."""

    means: dict[str, float] = field(default_factory=dict)  # what rewards logged
    counts: dict[str, float] = field(default_factory=dict)  # time-outs and the like, which add up over rounds


class Scorer:
    """Holds the rewards of a run, and sums their weighted scores for each sample."""

    @status.doing("loading the rewards")
    def __init__(
        self,
        rewards: Sequence[RewardConfig | Reward],
        chat_template_args: dict[str, Any] | None = None,
        on_failure: Fallback = "worst",
        has_teacher: bool = False,
    ) -> None:
        """Load the functions, but no model yet. Reward models render chats with `chat_template_args`."""
        self._entries: list[LoadedReward] = []
        self._on_failure = on_failure
        self._has_teacher = has_teacher
        self._failed_batches: Counter[str | None] = Counter()  # in a row, by reward; None is for all together
        self._warned: set[tuple[str, str]] = set()
        with ExitStack() as cleanup:
            for position, reward in enumerate(rewards):
                loaded = load_reward(reward, f"rewards.{position}", chat_template_args or {}, cleanup)
                self._entries.append(replace(loaded, name=_distinct(loaded.name, self.names)))
            self._cleanup = cleanup.pop_all()

    @property
    def names(self) -> list[str]:
        """The rewards' names in metrics."""
        return [entry.name for entry in self._entries]

    @property
    def weights(self) -> dict[str, float]:
        """Each reward's factor in the total, by name."""
        return {entry.name: entry.weight for entry in self._entries}

    @property
    def import_path(self) -> list[str]:
        """The folders in which the rewards look for modules, with any that their files have added."""
        return [folder for entry in self._entries for folder in entry.runner.signature.import_path]

    def compute_like(self, policy: ModelConfig) -> None:
        """Have reward models on a GPU compute in the type that the policy does."""
        for entry in self._entries:
            if isinstance(entry.runner, InProcess) and isinstance(entry.runner.function, RewardModel):
                entry.runner.function.compute_like(policy)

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
                    check_data(entry, rows, also_supplied)
            except InputError as error:
                if not source:
                    raise
                fix = "If the reward is not meant for it, name the others in the reward's `sources`."
                raise InputError(f"{error}\nThat is in the source {source!r}. {fix}") from None

    def score(self, groups: list[Group], state: TrainerState, seed: int = 0) -> Scores:
        """Fill in each sample's `rewards`, `reward` and `extras`. `seed` decides what rewards draw at random.

        The rewards that an agent or an environment has given already are added with the weight 1.
        """
        samples = samples_of(groups)
        intact = [sample for sample in samples if not sample.skipped and sample.failure is None]
        columns = list({name: None for sample in intact for name in sample.prompt.columns})
        batches = []
        for position, entry in enumerate(self._entries):
            own = [sample for sample in intact if entry.scores(sample.prompt.source_name)]
            reopens_thinking = entry.builtin is not None and entry.builtin.func in READ_CONCLUSIONS
            batches.append(ScoringBatch(own, columns, state, keyed_seed(seed, position), reopens_thinking))
        outcomes = self._call_all(batches, seed)

        scores: dict[Episode, dict[str, Score]] = {sample: {} for sample in intact}
        for entry, batch, outcome in zip(self._entries, batches, outcomes, strict=True):
            for index, sample in enumerate(batch.items):
                scores[sample][entry.name] = outcome.scores[index]
                sample.extras |= {column: values[index] for column, values in outcome.extras.items()}
            self._watch(entry, outcome)
        add_up(groups, self._entries, scores, self._on_failure, self._has_teacher)
        patience = max(map(_patience, self._entries), default=MAX_FAILED_BATCHES)
        self._stop_if_down(None, [sample.skipped for sample in samples], patience)
        return _metrics(list(zip(self._entries, outcomes, strict=True)))

    def close(self) -> None:
        """End the workers that this scorer started."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_all(self, batches: list[ScoringBatch], seed: int) -> list[Outcome]:
        """Call each reward on its batch. Every outcome has its scores, or else this raises."""
        jobs = list(zip(self._entries, batches, strict=True))
        pending = [entry.runner.start([batch])[0] if batch else Outcome() for entry, batch in jobs]
        with seeded(seed) if any(map(callable, pending)) else nullcontext():  # the async ones, which run together
            return [_completed(*job, outcome) for job, outcome in zip(jobs, finish(pending), strict=True)]

    def _watch(self, entry: LoadedReward, outcome: Outcome) -> None:
        """Warn once of a reward that is too slow or skips samples, and stop the run if it stays down."""
        reasons = [score.why if isinstance(score, Missing) and score != TIMED_OUT else None for score in outcome.scores]
        skipped = list(filter(None, reasons))
        outcome.counts["timeouts"] = outcome.scores.count(TIMED_OUT)
        # One batch of time-outs may be the model's doing, and gets the worst score. Batch after batch is the reward's.
        hung = "timed out for every completion" if outcome.is_down else None
        self._stop_if_down(entry.name, [reason or hung for reason in reasons], _patience(entry))
        if skipped:
            outcome.counts["skipped"] = len(skipped)
            text = f"gave no score to {len(skipped)} of {len(reasons)} samples ({skipped[-1]})."
            self._warn_once(entry, "skipped", f"{text} Such samples are left out of training.")
        if "batch_timeouts" in outcome.counts:
            text = "took too long for a batch, though no completion hangs alone, and has lost any state that it held."
            self._warn_once(entry, "batch_timeouts", f"{text} Raise its `timeout` under [[rewards]].")

    def _warn_once(self, entry: LoadedReward, count: str, text: str) -> None:
        if (entry.name, count) not in self._warned:
            self._warned.add((entry.name, count))
            logger.warning(f"The reward {entry.name!r} {text} See the metric rewards/{entry.name}/{count}.")

    def _stop_if_down(self, name: str | None, reasons: list[str | None], patience: int) -> None:
        """Count the batches in a row whose samples were all skipped, given the reason for each sample."""
        if reasons:
            self._failed_batches[name] = self._failed_batches[name] + 1 if all(reasons) else 0
        if reasons and self._failed_batches[name] >= patience:
            subject = f"The reward {name!r} has given" if name else "The samples have got"
            raise TandemError(
                f"{subject} no score for {patience} batch(es) in a row ({reasons[-1]}). "
                "Mend the cause, and run the same command again."
            )


def _patience(entry: LoadedReward) -> int:
    return (entry.builtin.keywords if entry.builtin else {}).get("max_failed_batches", MAX_FAILED_BATCHES)


def _completed(entry: LoadedReward, batch: ScoringBatch, outcome: Outcome) -> Outcome:
    """Return an outcome with a score for each completion, or raise an error that names the reward and the row."""
    if outcome.missing:
        outcome = score_the_rest(entry.runner, batch, outcome)
    if outcome.error:
        raise outcome.error
    if not outcome.failure:
        return outcome
    failure = find_culprit(entry.runner, batch, outcome.failure)
    if failure.index is None:
        place = f"on the batch that starts with {batch.where(0)}"
    else:
        place = f"on {batch.where(failure.index)}, for the completion {batch.items[failure.index].text!r:.100}"
    raise InputError(f"The reward {entry.name!r} {failure.what} {place}.\n{failure.detail}")


def _distinct(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _metrics(results: list[tuple[LoadedReward, Outcome]]) -> Scores:
    counts = {f"rewards/{entry.name}/{key}": float(n) for entry, one in results for key, n in one.counts.items()}
    return Scores(logged_means(metric for _, outcome in results for metric in outcome.metrics), counts)


def logged_means(metrics: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Average what was passed to `log_metric`, by name."""
    logged = defaultdict(list)
    for name, value in metrics:
        logged[f"logged/{name}" if TANDEMS_OWN.fullmatch(name) else name].append(value)
    return {name: fmean(values) for name, values in logged.items()}
