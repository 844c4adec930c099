"""How much better each sample is than the others of its group."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

STD_FLOOR = 1e-4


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


def _centered(rewards: Tensor) -> Tensor:
    # Shifted first, so that equal rewards give exactly 0 however their mean rounds.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)
    return shifted - shifted.nanmean(1, keepdim=True)


def _std(rewards: Tensor) -> Tensor:
    counts = (~rewards.isnan()).sum(1, keepdim=True)
    return (_centered(rewards).square().nansum(1, keepdim=True) / (counts - 1)).sqrt()
