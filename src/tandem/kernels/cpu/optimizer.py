"""AdamW and the gradient norm."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, Thread, share
from tandem.kernels.cpu.simd import LANES, fma, lane_sum, splat, sqrt
from tandem.kernels.cpu.vectors import read, write

BLOCK = 8192  # squares summed in float32; fixed, so that threads do not change the sum


def gradient_norm(gradients: Iterable[Tensor]) -> float:
    """Compute the 2-norm of all the gradients together."""
    block_sums: list[float] = []
    for gradient in gradients:
        sums = gradient.new_empty(math.ceil(gradient.numel() / BLOCK))
        _sum_squares(gradient.contiguous(), sums, gradient.numel())
        block_sums += sums.tolist()
    return math.sqrt(math.fsum(block_sums))


def adamw(parameter_groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    """Make an AdamW optimizer whose step is one kernel."""
    return AdamW(parameter_groups, **options)


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW, with its options and its state, in one pass over memory."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr = group["lr"]
            (beta1, beta2) = group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not weight.is_contiguous():
                    raise ValueError("AdamW needs contiguous parameters")
                state = self.state[weight]
                if not state:
                    zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                    state.update(zeros, step=torch.tensor(0.0))
                step = float(state["step"].add_(1))
                _update(
                    weight, weight.grad.contiguous(), state["exp_avg"], state["exp_avg_sq"], weight.numel(),
                    beta1, beta2, 1 - lr * group["weight_decay"], lr / (1 - beta1**step),
                    1 / math.sqrt(1 - beta2**step), group["eps"],
                )  # fmt: skip


@Kernel
def _sum_squares(thread: Thread, values: Floats, sums: Floats, size: int) -> None:
    start, stop = share(size, BLOCK, thread)
    for block in range(start, stop, BLOCK):
        squares = splat(0.0)
        for at in range(block, min(stop, block + BLOCK), LANES):
            lanes = read(values + at, stop - at)
            squares = fma(lanes, lanes, squares)
        sums[block // BLOCK] = lane_sum(squares)


@Kernel
def _update(
    thread: Thread, weights: Floats, gradients: Floats, means: Floats, squares: Floats, size: int,
    beta1: float, beta2: float, decay: float, step_size: float, correction: float, eps: float,
) -> None:  # fmt: skip
    start, stop = share(size, LANES, thread)
    for at in range(start, stop, LANES):
        count = stop - at
        gradient = read(gradients + at, count)
        mean = fma(gradient, 1 - beta1, read(means + at, count) * beta1)
        square = fma(gradient * gradient, 1 - beta2, read(squares + at, count) * beta2)
        write(means + at, count, mean)
        write(squares + at, count, square)
        write(
            weights + at,
            count,
            fma(mean / fma(sqrt(square), correction, eps), -step_size, read(weights + at, count) * decay),
        )
