"""AdamW with its schedule and gradient clipping."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tandem.config.schema import OptimizerConfig
from tandem.errors import TandemError
from tandem.kernels import Kernels


def learning_rate(config: OptimizerConfig, done: int, total: int) -> float:
    """For the update that follows `done` of `total`. As in `transformers`, warm-up starts at 0."""
    if done < config.warmup_steps:
        return config.lr * done / config.warmup_steps
    progress = (done - config.warmup_steps) / max(1, total - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * factors[config.schedule]


class Optimizer:
    def __init__(self, model: nn.Module, kernels: Kernels, config: OptimizerConfig, total_updates: int) -> None:
        self.kernels, self.config, self.total_updates = kernels, config, total_updates
        self.updates_done = 0
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {
                "params": [parameter for parameter in self.parameters if (parameter.ndim > 1) == decays],
                "weight_decay": decay,
            }
            for decays, decay in ((True, config.weight_decay), (False, 0.0))
        ]
        self.adamw = kernels.adamw(groups, lr=config.lr, betas=(config.beta1, config.beta2), eps=config.eps)

    def zero_gradients(self) -> None:
        """Zeros rather than None, so that AdamW's step is the same whichever samples were skipped."""
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()

    @property
    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def step(self, before_change: Callable[[], None]) -> dict[str, float]:
        norm = self.kernels.gradient_norm(self.gradients)
        if not math.isfinite(norm):
            raise TandemError(
                f"The gradient of update {self.updates_done + 1} is not finite, and was not applied. "
                "Lower optimizer.lr, or look for very large rewards."
            )
        before_change()
        if 0 < self.config.max_grad_norm < norm + 1e-6:
            for gradient in self.gradients:
                gradient.mul_(self.config.max_grad_norm / (norm + 1e-6))
        rate = learning_rate(self.config, self.updates_done, self.total_updates)
        for group in self.adamw.param_groups:
            group["lr"] = rate
        self.adamw.step()
        self.updates_done += 1
        return {"grad_norm": norm, "learning_rate": rate}
