"""This rank's part of a policy. Every rank makes the same calls, and each does its share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tandem.kernels import fuses
from tandem.model.packing import deal, micro_batches, pack, sampled_ids
from tandem.model.policy import Mode, Policy, ScoreKernel
from tandem.model.sharding.sequence import TokenSlice
from tandem.model.sharding.weights import ShardedWeights
from tandem.types import Group, Sample, samples_of


class ParallelPolicy(Policy):
    """A policy whose weights or samples are divided over several ranks."""

    def __init__(self, sharded: ShardedWeights, mode: Mode, **options: Any) -> None:
        super().__init__(sharded.model, mode, **options)
        self.sharded, self.mesh, self.device = sharded, sharded.mesh, sharded.mesh.device
        for module in list(self._forwards):  # `gated_linear` would pass over the hooks of an MLP's last layer
            if getattr(module, "down_proj", None) in sharded.hooked and not fuses(mode.kernels):
                del self._forwards[module]

    def own_batches(self, groups: Sequence[Group], budget: int) -> list[list[Group]]:
        """The ranks that share shards get equally many, so some may be empty."""
        shard, packed = self.mesh.shard, self.mode.packed
        budget = budget if packed or shard.size == 1 else 1  # each unpacked sample is a pass that all must make
        shares = deal(groups, self.mesh.dp_size)[self.mesh.dp_rank - shard.index :][: shard.size]
        batches = [micro_batches(share, budget, share_prompts=packed) for share in shares]
        return batches[shard.index] + [[] for _ in range(max(map(len, batches)) - len(batches[shard.index]))]

    def _scored(self, groups: Sequence[Group], temperature: float, kernel: ScoreKernel) -> Tensor:
        """The same on the processes of a data-parallel rank, which must pass the same groups."""
        compute = self._scored_in_slices if self.mesh.sequence.size > 1 else super()._scored
        scores = self.sharded.run(lambda: compute(groups, temperature, kernel))
        if scores.requires_grad and not self.mesh.leads_dp_rank:
            scores.register_hook(torch.zeros_like)  # their gradients are added up, so the loss counts on one
        return scores

    def _by_sample(
        self, groups: Sequence[Group], budget: int, compute: Callable[[list[Group]], Tensor]
    ) -> dict[Sample, list[float]]:
        samples = samples_of(groups)
        own = super()._by_sample(groups, budget, compute)
        found = self.mesh.from_dp_ranks([[index, own[sample]] for index, sample in enumerate(samples) if sample in own])
        return {samples[index]: values for share in found for index, values in share}

    def _scored_in_slices(self, groups: Sequence[Group], temperature: float, kernel: ScoreKernel) -> Tensor:
        own = TokenSlice(pack(groups), self.mesh.sequence, self.device)
        hidden = self._forward_packed(own.packed, None, own.all_rows)
        return own.all_outputs(self._score_tokens(hidden, sampled_ids(groups)[own.outputs], temperature, kernel))
