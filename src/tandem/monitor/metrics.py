"""The numbers that describe a batch of samples, under TRL's names."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from tandem.rollout import Group, Metrics, samples_of


def describe(groups: Sequence[Group]) -> Metrics:
    samples = samples_of(groups)
    metrics: Metrics = {}
    metrics["reward"], metrics["reward_std"] = _mean_and_std(sample.reward for sample in samples)
    for name in samples[0].rewards:
        values = (sample.rewards[name] for sample in samples)
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(values)
    metrics["frac_reward_zero_std"] = fmean(not group.has_signal for group in groups)
    metrics["frac_reward_none"] = fmean(sample.reward is None for sample in samples)

    lengths = [len(sample.ids) for sample in samples]
    terminated = [len(sample.ids) for sample in samples if sample.finish_reason == "stop"]
    for name, summary in (("mean", fmean), ("min", min), ("max", max)):
        metrics[f"completions/{name}_length"] = summary(lengths)
        metrics[f"completions/{name}_terminated_length"] = summary(terminated or [0])
    metrics["completions/clipped_ratio"] = 1 - len(terminated) / len(samples)
    metrics["entropy"] = sum(sample.entropy for sample in samples) / sum(lengths)
    return metrics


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
