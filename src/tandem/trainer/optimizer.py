"""AdamW with its schedule and gradient clipping."""

import math

import torch
from torch import Tensor

from tandem.config.schema import OptimizerConfig
from tandem.errors import InputError, NotFinite
from tandem.kernels import Kernels, stock
from tandem.model.loading import check_trainable
from tandem.model.sharding.weights import ShardedWeights, local
from tandem.ranks.channel import together
from tandem.trainer.moving_reference import MovingReference
from tandem.trainer.schedule import Schedule


class Optimizer:
    """Sums, clips and applies the gradients.

    It works on `pieces`: this rank's rows of each trained weight, which in one process are the weights themselves.
    """

    def __init__(self, sharded: ShardedWeights, kernels: Kernels, config: OptimizerConfig, total_updates: int) -> None:
        self.sharded = sharded
        self.config = config
        self.schedule = Schedule(config, total_updates)
        self.updates_done = 0
        self.moving_reference: MovingReference | None = None
        self._norm = 0.0
        self.pieces = {name: local(weight) for name, weight in sharded.parameters.items() if weight.requires_grad}
        try:
            check_trainable(sharded.model)
        except InputError as error:
            raise together(error) from None
        offloaded = next(iter(self.pieces.values())).is_cpu and sharded.mesh.device.type != "cpu"
        self.kernels: Kernels = stock if offloaded else kernels
        groups = [
            {
                "params": [piece for piece in self.pieces.values() if (piece.ndim > 1) == decays and piece.numel()],
                "weight_decay": decay,
            }
            for decays, decay in ((True, config.weight_decay), (False, 0.0))
        ]
        self.adamw = self.kernels.adamw(groups, lr=config.lr, betas=(config.beta1, config.beta2), eps=config.eps)

    @torch.inference_mode(False)
    def zero_gradients(self) -> None:
        """Set the gradients to zeros. Not to None, so that AdamW's step is the same whichever samples were skipped."""
        for name, piece in self.pieces.items():
            weight = self.sharded.parameters[name]
            if weight.grad is None:
                weight.grad = self.kernels.new_gradient(weight) if piece is weight else torch.empty_like(weight)
            piece.grad = local(weight.grad).zero_()

    def free_gradients(self) -> None:
        """Give up the gradients' memory until the next `zero_gradients`."""
        for name, piece in self.pieces.items():
            self.sharded.parameters[name].grad = None
            piece.grad = None

    @property
    def gradients(self) -> dict[str, Tensor]:
        """This rank's rows of each gradient, by name."""
        return {name: piece.grad for name, piece in self.pieces.items() if piece.grad is not None}

    def finish_gradients(self) -> float:
        """Sum the gradients over the ranks, which FSDP has done only along `shard`, and return their norm.

        Raises NotFinite if it is not finite.
        """
        mesh = self.sharded.mesh
        gradients = self.gradients
        divided = self.sharded.divided_by_tensor
        mesh.tensor.add_up([gradient for name, gradient in gradients.items() if name not in divided], mesh.device)
        for axis in (mesh.sequence, mesh.replicas):
            axis.add_up(list(gradients.values()), mesh.device)

        counted = [value for name, value in gradients.items() if name in divided or not mesh.tensor.index]
        counted = [] if mesh.replicas.index or mesh.sequence.index else list(filter(Tensor.numel, counted))
        self._norm = math.hypot(*mesh.from_ranks(self.kernels.gradient_norm(counted) if counted else 0.0))
        if not math.isfinite(self._norm):
            raise together(
                NotFinite(
                    f"The gradient of update {self.updates_done + 1} is not finite, and was not applied. "
                    "Lower optimizer.lr, or look for very large rewards."
                )
            )
        return self._norm

    @torch.inference_mode(False)
    def step(self, *, moves_weights: bool = True) -> dict[str, float]:
        """Clip the gradients and update the weights, after `finish_gradients`. Returns the metrics of the step."""
        if 0 < self.config.max_grad_norm < self._norm + 1e-6:
            for gradient in self.gradients.values():
                gradient.mul_(self.config.max_grad_norm / (self._norm + 1e-6))
        rate = self.schedule.rate(self.updates_done) if moves_weights else 0.0  # or momentum and decay would
        for group in self.adamw.param_groups:
            group["lr"] = rate
        self.adamw.step()
        self.updates_done += 1
        if self.moving_reference:
            self.moving_reference.follow(self.pieces, self.updates_done)
        return {"learning_rate": rate}
