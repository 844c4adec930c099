"""How much better each sample is than the others of its group."""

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


def _centered(rewards: Tensor) -> Tensor:
    # Shifted first, so that equal rewards give exactly 0 however their mean rounds.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)
    return shifted - shifted.nanmean(1, keepdim=True)


def _std(rewards: Tensor) -> Tensor:
    counts = (~rewards.isnan()).sum(1, keepdim=True)
    return (_centered(rewards).square().nansum(1, keepdim=True) / (counts - 1)).sqrt()
