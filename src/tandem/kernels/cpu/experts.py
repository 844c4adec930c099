"""The linear layers of a mixture of experts: the exact matrix product, once for each expert on the rows that it got."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.compact import narrowest, raw, with_raw
from tandem.kernels.cpu.matmul import matmul
from tandem.kernels.cpu.memory import empty
from tandem.kernels.cpu.tape import run_afresh
from tandem.kernels.interface import accumulates_in_place, compute_type, differentiable
from tandem.kernels.quantized import Quantized
from tandem.kernels.routes import Routes
from tandem.kernels.stock import weighted_sum


def expert_linear(x: Tensor, weight: Tensor, routes: Routes) -> Tensor:
    """Multiply each route's row of `x` by the matrix of its expert."""
    routes.check(x, weight)
    return (_ExpertLinear.apply if differentiable(x, weight) else _forward)(x, weight, routes, compute_type(x))


def _forward(x: Tensor, weight: Tensor, routes: Routes, dtype: torch.dtype) -> Tensor:
    y = empty(*routes.choices.shape, weight.shape[1])
    values = narrowest(weight, dtype)
    multiply = functools.partial(_multiply, values if isinstance(values, Quantized) else None, dtype)
    run_afresh(multiply, x, raw(values), routes.order, routes.starts, y)
    return y


def _multiply(
    form: Quantized | None, dtype: torch.dtype, x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, y: Tensor
) -> None:
    inputs = _by_expert(x, order)
    outputs = empty(len(order), y.shape[2])
    matrices = (weight if form is None else with_raw(form, weight)).mT
    for expert, rows in _rows_of_experts(starts):
        matmul(inputs[rows], matrices[expert], out=outputs[rows], dtype=dtype)
    y.flatten(0, 1).index_copy_(0, order, outputs)


def _by_expert(x: Tensor, order: Tensor) -> Tensor:
    """The row of each route, in `order`. The routes of a token may share one."""
    rows = x.flatten(0, 1)
    routes_per_row = len(order) // max(1, len(rows))
    return torch.index_select(rows, 0, order // routes_per_row, out=empty(len(order), x.shape[2]))


def _rows_of_experts(starts: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        if start < stop:
            yield expert, slice(start, stop)


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, routes: Routes, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.shares_rows = x.shape[1] == 1
        ctx.weight = weight  # not through save_for_backward, whose copy under checkpointing has no `grad`
        ctx.routes = routes
        ctx.dtype = dtype
        return _forward(x, weight, routes, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx = _forward(dy, ctx.weight.mT, ctx.routes, ctx.dtype) if ctx.needs_input_grad[0] else None
        if dx is not None and ctx.shares_rows:
            dx = weighted_sum(dx, dx.new_ones(dx.shape[:2]))[:, None]
        return dx, None if x is None else _weight_gradient(dy, x, ctx.weight, ctx.routes, ctx.dtype), None, None


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, routes: Routes, dtype: torch.dtype) -> Tensor | None:
    """None if it could be added to the gradient that the weight already has."""
    existing = weight.grad if accumulates_in_place(weight) else None
    gradient = dy.new_zeros(weight.shape) if existing is None else existing
    incoming = _by_expert(dy, routes.order)
    inputs = _by_expert(x, routes.order)
    for expert, rows in _rows_of_experts(routes.starts):
        matmul(incoming[rows].T, inputs[rows], out=gradient[expert], add=True, dtype=dtype)
    return gradient if existing is None else None
