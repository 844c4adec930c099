"""This rank's part of a policy. Every rank makes the same calls, and each does its share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandem.kernels import fuses
from tandem.model.head import Scoring
from tandem.model.packing import deal, micro_batches, pack, sampled_ids
from tandem.model.policy import Backend, Policy
from tandem.model.sharding.sequence import TokenSlice
from tandem.model.sharding.weights import ShardedWeights
from tandem.types import TrainRow, Tree, flatten


class ParallelPolicy(Policy):
    """A policy whose weights or samples are divided over several ranks."""

    def __init__(self, sharded: ShardedWeights, backend: Backend, **options: Any) -> None:
        super().__init__(sharded.model, backend, **options)
        self.sharded, self.mesh, self.device = sharded, sharded.mesh, sharded.mesh.device
        for module in list(self._forwards):  # `gated_linear` would pass over the hooks of an MLP's last layer
            if getattr(module, "down_proj", None) in sharded.hooked and not fuses(backend.kernels):
                del self._forwards[module]

    def own_batches(self, trees: Sequence[Tree], budget: int) -> list[list[Tree]]:
        """The ranks that share shards get equally many, so some may be empty."""
        shard, packed = self.mesh.shard, self.backend.packed
        budget = budget if packed or shard.size == 1 else 1  # each unpacked sample is a pass that all must make
        shares = deal(trees, self.mesh.dp_size)[self.mesh.dp_rank - shard.index :][: shard.size]
        batches = [micro_batches(share, budget, share_prompts=packed) for share in shares]
        return batches[shard.index] + [[] for _ in range(max(map(len, batches)) - len(batches[shard.index]))]

    def _scored(self, trees: Sequence[Tree], scoring: Scoring) -> Tensor:
        """The same on the processes of a data-parallel rank, which must pass the same trees."""
        if self.mesh.sequence.size > 1 or self.mesh.tensor.size > 1:  # a process gets only a part of the gradient
            scoring = replace(scoring, expected_gradient=None)
        compute = self._scored_in_slices if self.mesh.sequence.size > 1 else super()._scored
        scores = self.sharded.run(lambda: compute(trees, scoring))
        if scores.requires_grad and not self.mesh.leads_dp_rank:
            scores.register_hook(torch.zeros_like)  # their gradients are added up, so the loss counts on one
        return scores

    def _by_row(
        self, trees: Sequence[Tree], budget: int, compute: Callable[[list[Tree]], Tensor]
    ) -> dict[TrainRow, list[float]]:
        rows = flatten(trees)
        own = super()._by_row(trees, budget, compute)
        found = self.mesh.from_dp_ranks([[index, own[row]] for index, row in enumerate(rows) if row in own])
        return {rows[index]: values for share in found for index, values in share}

    def _scored_in_slices(self, trees: Sequence[Tree], scoring: Scoring) -> Tensor:
        own = TokenSlice(pack(trees), self.mesh.sequence, self.device)
        hidden = self._forward_packed(own.packed, None, own.all_rows)
        return own.all_outputs(self._score_tokens(hidden, sampled_ids(trees)[own.outputs], scoring))
