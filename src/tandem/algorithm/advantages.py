"""How much better each sample is than the others of its group."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from tandem.algorithm.custom_advantage import CustomAdvantage
from tandem.config.schema import AlgorithmConfig
from tandem.system.threads import one_thread
from tandem.turns import trained_turns
from tandem.types import Group, samples_of

STD_FLOOR = 1e-4
Scale = Literal["group", "batch", "none"]  # whose standard deviation divides the advantages


class Advantages:
    """Gives each sampled token its advantage, from the rewards and from the teacher."""

    def __init__(self, config: AlgorithmConfig, reward_weights: Mapping[str, float], teacher_weight: float) -> None:
        """Raises InputError if `algorithm.advantage` names a function that cannot be loaded."""
        self.config = config
        self.reward_weights = reward_weights
        self.teacher_weight = teacher_weight
        self.custom = None if config.advantage in ("episode", "turn") else CustomAdvantage(config.advantage)

    def assign(self, groups: Sequence[Group]) -> None:
        """Fill in each episode's `advantage`, which is that of its first turn, and the `advantages` of its rows."""
        with one_thread():
            by_turn = self._by_turn(groups)
        for sample, values in zip(samples_of(groups), by_turn, strict=True):
            sample.advantage = values[0]
            of_turn = dict(zip(sample.turns, itertools.cycle(values)))
            for row, turns in zip(sample.rows, trained_turns(sample.turns), strict=True):
                row.advantages = [of_turn[turn] for turn in turns for _ in turn.ids]
                if "teacher" in row.logprobs:
                    terms = zip(row.advantages, row.logprobs["teacher"], row.logprobs["sampler"], strict=True)
                    row.advantages = [own + self.teacher_weight * (theirs - ours) for own, theirs, ours in terms]

    def _by_turn(self, groups: Sequence[Group]) -> list[list[float]]:
        """Compute, for each sample, an advantage for each of its turns or a single one for all of them."""
        config = self.config
        if self.custom:
            return [values for group in groups for values in self.custom(group)]
        if config.advantage == "turn":
            return _turn_advantages(groups, config.scale_rewards)
        samples = samples_of(groups)
        shape = (len(groups), len(groups[0].samples))
        if config.multi_objective_aggregation == "sum_then_normalize":
            values = advantages(_tensor(sample.reward for sample in samples).view(shape), config.scale_rewards)
        else:
            names = sorted({name for sample in samples for name in sample.rewards})
            rewards = _tensor(sample.rewards.get(name) for name in names for sample in samples)
            weights = [self.reward_weights.get(name, 1.0) for name in names]  # an episode's own have the weight 1
            values = advantages_by_reward(rewards.view(len(names), *shape), weights)
        return values.view(-1, 1).tolist()


def _turn_advantages(groups: Sequence[Group], scale: Scale) -> list[list[float]]:
    """Compare the rewards from each turn on with those of the group's other episodes that got that far."""
    samples = samples_of(groups)
    shape = (len(groups), len(groups[0].samples))
    failed = torch.tensor([sample.failure is not None for sample in samples]).view(shape)
    to_go = _tensor(sample.reward for sample in samples).view(shape)
    by_turn = []
    for index in range(max(len(sample.turns) or 1 for sample in samples)):
        turns = [sample.turns[index] if index < len(sample.turns) else None for sample in samples]
        # An episode that failed before its first turn still counts in the first baseline.
        to_go = to_go.where(torch.tensor([bool(turn) or not index for turn in turns]).view(shape), torch.nan)
        lowest = to_go.nan_to_num(torch.inf).amin(1, keepdim=True)
        returns = to_go.where(~failed | to_go.isnan() | (index == 0), lowest)  # failing must not pay at any turn
        by_turn.append(advantages(returns, scale).flatten().tolist())
        to_go = to_go - _tensor((turn.reward if turn else None) or 0.0 for turn in turns).view(shape)
    return [[values[number] for values in by_turn[: len(sample.turns) or 1]] for number, sample in enumerate(samples)]


def assign_loss_masks(groups: Sequence[Group], config: AlgorithmConfig) -> None:
    """Leave skipped episodes out of the loss, and truncated ones if the config says so."""
    for sample in samples_of(groups):
        if sample.skipped or (config.mask_truncated_completions and sample.finish_reason == "length"):
            for row in sample.rows:
                row.loss_mask = [False] * row.length


def advantages(rewards: Tensor, scale: Scale) -> Tensor:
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
