"""Adds up the scores of each sample. What the model broke gets the worst score, and an outage skips the sample."""

import math
from collections.abc import Iterable, Mapping, Sequence

from tandem.config.rewards import Fallback
from tandem.rewards.outcome import TIMED_OUT, Missing, Score
from tandem.rewards.resolve import LoadedReward
from tandem.types import Episode, Group, samples_of


def add_up(
    groups: Sequence[Group],
    rewards: Sequence[LoadedReward],
    scores: Mapping[Episode, Mapping[str, Score]],
    on_failure: Fallback,
    has_teacher: bool,
) -> None:
    """Fill in each sample's `rewards`, `reward` and `skipped` from its scores, which are by the rewards' names."""
    for sample in samples_of(groups):
        _record(sample, rewards, scores.get(sample, {}), on_failure)
    batch = _intact(samples_of(groups))
    in_batch = [scores[sample] for sample in batch]
    for group in groups:
        in_group = [scores[sample] for sample in _intact(group.samples)]
        for sample in _intact(group.samples):
            _add_total(sample, rewards, scores[sample], in_group, in_batch)
    if has_teacher and on_failure == "worst" and not rewards and all(sample.reward is None for sample in batch):
        return  # a run with only a teacher has no worst score
    for group in groups:
        for sample in group.samples:
            if sample.failure is not None and not sample.skipped:
                # Where the whole group failed, 0 could be the best score there is, as with a reward that is a cost.
                _score_as_failed(sample, rewards, _intact(group.samples) or batch, on_failure)


def _intact(samples: Iterable[Episode]) -> list[Episode]:
    return [sample for sample in samples if sample.failure is None and not sample.skipped]


def _record(
    sample: Episode, rewards: Sequence[LoadedReward], scores: Mapping[str, Score], on_failure: Fallback
) -> None:
    """Decide whether the sample is skipped. If it is, or if it has failed, it loses the rewards that it brought."""
    if sample.failure is not None and on_failure == "skip":
        sample.skipped = sample.skipped or sample.failure or "its episode failed"
    for reward in rewards:
        score = scores.get(reward.name)
        if isinstance(score, Missing) and (score != TIMED_OUT or reward.on_timeout == "skip"):
            sample.skipped = sample.skipped or f"{reward.name}: {score.why}"
    if sample.skipped or sample.failure is not None:
        sample.rewards = {reward.name: None for reward in rewards}
        sample.reward = None


def _add_total(
    sample: Episode,
    rewards: Sequence[LoadedReward],
    scores: Mapping[str, Score],
    in_group: Sequence[Mapping[str, Score]],
    in_batch: Sequence[Mapping[str, Score]],
) -> None:
    own = sample.rewards  # from its agent or its environment, with the weight 1
    sample.rewards = {}
    for reward in rewards:
        score = scores.get(reward.name)
        if isinstance(score, Missing):
            others = _numbers(in_group, reward.name) or _numbers(in_batch, reward.name)
            score = _worst(others, reward.weight) if isinstance(reward.on_timeout, str) else reward.on_timeout
        sample.rewards[reward.name] = score
    if timed_out := [name for name, score in scores.items() if score == TIMED_OUT]:
        sample.extras["timed_out"] = ", ".join(timed_out)
    terms = [reward.weight * score for reward in rewards if (score := sample.rewards[reward.name]) is not None]
    sample.reward = math.fsum(terms) if terms else None
    for name, value in own.items():
        if value is not None:
            sample.rewards[f"{name}_episode" if name in sample.rewards else name] = value
            sample.reward = math.fsum([sample.reward or 0.0, value])


def _score_as_failed(
    sample: Episode, rewards: Sequence[LoadedReward], peers: Sequence[Episode], on_failure: Fallback
) -> None:
    """Give a failed sample the worst total. Each reward gets its worst score too, for `normalize_then_sum`."""
    weights = {reward.name: reward.weight for reward in rewards}
    applying = {reward.name for reward in rewards if reward.scores(sample.prompt.source_name)}
    for name in weights | {name: None for peer in peers for name in peer.rewards}:
        others = _numbers([peer.rewards for peer in peers], name)
        if (name in applying or name not in weights) and (others or not peers):
            sample.rewards[name] = _worst(others, weights.get(name, 1.0))
    totals = [peer.reward for peer in peers if peer.reward is not None]
    sample.reward = _worst(totals, 1.0) if isinstance(on_failure, str) else on_failure


def _numbers(samples: Iterable[Mapping[str, Score]], name: str) -> list[float]:
    return [score for scores in samples if isinstance(score := scores.get(name), int | float)]


def _worst(scores: Iterable[float], weight: float) -> float:
    """Return the score that adds least to a total, or 0 if that adds less."""
    return min([0.0, *scores], key=lambda score: weight * score)
