"""The numbers that describe a batch of samples, under TRL's names."""

from collections.abc import Iterable, Sequence
from math import comb
from statistics import fmean, stdev

from tandem.types import Group, Metrics, samples_of


def describe(groups: Sequence[Group]) -> Metrics:
    """The rewards, lengths and entropy of scored groups. Only sampled tokens count."""
    samples = samples_of(groups)
    metrics: Metrics = {}
    metrics["reward"], metrics["reward_std"] = _mean_and_std(sample.reward for sample in samples)
    for name in {name: None for sample in samples for name in sample.rewards}:
        values = (sample.rewards.get(name) for sample in samples)
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(values)
    metrics["frac_reward_zero_std"] = fmean(not group.rewards_differ() for group in groups)
    metrics["frac_reward_none"] = fmean(sample.reward is None for sample in samples)

    if any(sample.spans is not None for sample in samples):
        metrics["episodes/turns"] = fmean(sum(bool(turn.ids) for turn in sample.turns) for sample in samples)
        metrics["episodes/fork_rate"] = fmean(len(sample.rows) > 1 for sample in samples)
        metrics["episodes/failed"] = sum(sample.failure is not None for sample in samples)

    samples = [sample for sample in samples if not sample.skipped] or samples
    lengths = [sample.length for sample in samples]
    terminated = [length for sample, length in zip(samples, lengths, strict=True) if sample.finish_reason == "stop"]
    for name, summary in (("mean", fmean), ("min", min), ("max", max)):
        metrics[f"completions/{name}_length"] = summary(lengths)
        metrics[f"completions/{name}_terminated_length"] = summary(terminated or [0])
    metrics["completions/clipped_ratio"] = 1 - len(terminated) / len(samples)
    metrics["entropy"] = sum(turn.entropy for sample in samples for turn in sample.turns) / max(1, sum(lengths))
    return metrics


def describe_teacher(groups: Sequence[Group]) -> Metrics:
    """Estimate the KL divergence from the sampler to the teacher, from the tokens that the teacher has scored."""
    rows = [row for sample in samples_of(groups) for row in sample.rows if "teacher" in row.logprobs]
    gaps = [
        ours - theirs
        for row in rows
        for ours, theirs in zip(row.logprobs["sampler"], row.logprobs["teacher"], strict=True)
    ]
    return {"teacher/kl": fmean(gaps)} if gaps else {}


def describe_sources(groups: Sequence[Group]) -> Metrics:
    """How many prompts each named source gave, and their mean reward."""
    metrics: Metrics = {}
    for name in sorted({group.prompt.source_name for group in groups} - {""}):
        own = [group for group in groups if group.prompt.source_name == name]
        metrics[f"sources/{name}/prompts"] = len(own)
        metrics[f"sources/{name}/reward"], _ = _mean_and_std(sample.reward for sample in samples_of(own))
    return metrics


def pass_at_k(groups: Sequence[Group], pass_reward: float, reward: str | None = None) -> Metrics:
    """The chance that one of k samples passes, estimated without bias, for powers of 2 and for the group's size.

    It goes by the score of the reward with this name, or else by the total. Skipped samples do not count.
    """
    size = len(groups[0].samples)
    counts = []  # of each group's samples, and of those that failed
    for group in groups:
        scores = [each.rewards.get(reward) if reward else each.reward for each in group.samples if not each.skipped]
        counts.append((len(scores), sum(score is None or score < pass_reward for score in scores)))
    return {
        f"pass@{k}": fmean(chances)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
        if (chances := [1 - comb(failed, k) / comb(count, k) for count, failed in counts if count >= k])
    }


def average(lines: Sequence[Metrics]) -> Metrics:
    """Each metric's mean over the lines that have it."""
    found: dict[str, list[float]] = {name: [] for line in lines for name in line}
    for line in lines:
        for name, value in line.items():
            found[name] += [] if value is None else [value]
    return {name: fmean(values) if len(values) > 1 else next(iter(values), None) for name, values in found.items()}


def _mean_and_std(scores: Iterable[float | None]) -> tuple[float | None, float | None]:
    values = [score for score in scores if score is not None]
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None
