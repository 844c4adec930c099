"""How much better each sample is than the others of its group."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from tandem.config.schema import AlgorithmConfig
from tandem.system.threads import one_thread
from tandem.types import Group, samples_of

STD_FLOOR = 1e-4


def assign_advantages(groups: Sequence[Group], config: AlgorithmConfig, weights: Mapping[str, float]) -> None:
    """Give each episode its advantage, and each of its sampled tokens the same. `weights` are those of the rewards."""
    samples = samples_of(groups)
    shape = (len(groups), len(groups[0].samples))
    with one_thread():
        if config.multi_objective_aggregation == "sum_then_normalize":
            values = advantages(_tensor(sample.reward for sample in samples).view(shape), config.scale_rewards)
        else:
            names = sorted({name for sample in samples for name in sample.rewards})
            rewards = _tensor(sample.rewards.get(name) for name in names for sample in samples)
            values = advantages_by_reward(rewards.view(len(names), *shape), [weights.get(name, 1.0) for name in names])
    for sample, advantage in zip(samples, values.flatten().tolist(), strict=True):
        sample.advantage = advantage
        for row in sample.rows:
            row.advantages = [advantage] * row.length


def assign_loss_masks(groups: Sequence[Group], config: AlgorithmConfig) -> None:
    """Leave skipped episodes out of the loss, and truncated ones if the config says so."""
    for sample in samples_of(groups):
        if sample.skipped or (config.mask_truncated_completions and sample.finish_reason == "length"):
            for row in sample.rows:
                row.loss_mask = [False] * row.length


def advantages(rewards: Tensor, scale: Literal["group", "batch", "none"]) -> Tensor:
    """`rewards` is [groups, samples]. NaN is a sample with no reward: it enters no statistic and gets 0."""
    centered = _centered(rewards)
    if scale != "none":
        centered = centered / (_std(rewards if scale == "group" else rewards.reshape(1, -1)) + STD_FLOOR)
    return centered.nan_to_num(0.0)


def advantages_by_reward(rewards: Tensor, weights: Sequence[float]) -> Tensor:
    """Standardize each reward within its group, add them up by their weights, and standardize that over the batch.

    `rewards` is [functions, groups, samples], with NaN where a function does not apply.
    """
    totals = rewards.new_zeros(rewards.shape[1:])
    for weight, own in zip(weights, rewards, strict=True):
        totals += weight * advantages(own, "group")
    # Every group adds up to 0 already. Subtracting a rounded mean would spoil the exact zeros, which are skipped.
    scored = totals.where(~rewards.isnan().all(0), torch.nan)
    return (scored / (_std(scored.reshape(1, -1)) + STD_FLOOR)).nan_to_num(0.0)


def _tensor(rewards: Iterable[float | None]) -> Tensor:
    return torch.tensor([math.nan if reward is None else reward for reward in rewards], dtype=torch.float64)


def _centered(rewards: Tensor) -> Tensor:
    # Shifted first, so that equal rewards give exactly 0 however their mean rounds.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)
    return shifted - shifted.nanmean(1, keepdim=True)


def _std(rewards: Tensor) -> Tensor:
    counts = (~rewards.isnan()).sum(1, keepdim=True)
    return (_centered(rewards).square().nansum(1, keepdim=True) / (counts - 1)).sqrt()
