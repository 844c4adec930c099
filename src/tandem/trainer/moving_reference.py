"""A KL reference that follows the policy at a distance: TRL's `sync_ref_model`."""

import torch
from torch import Tensor

from tandem.config.schema import AlgorithmConfig
from tandem.model.sharding.weights import ShardedWeights, local


class MovingReference:
    """Mixes the trained weights into the reference's, on schedule. Both are in one layout, so ranks work alone."""

    def __init__(self, reference: ShardedWeights, config: AlgorithmConfig) -> None:
        self.pieces = {name: local(weight) for name, weight in reference.parameters.items()}
        self.config = config

    @torch.no_grad()
    def follow(self, trained: dict[str, Tensor], updates_done: int) -> None:
        """Move towards this rank's rows of the trained weights, if that is due after so many updates."""
        if updates_done % self.config.ref_model_sync_steps:
            return
        share = self.config.ref_model_mixup_alpha
        for name, piece in trained.items():
            # Not `add_(alpha=...)`, which fuses the multiplication for some elements, depending on the threads.
            self.pieces[name].mul_(1 - share).add_(piece * share)
