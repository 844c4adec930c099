"""Linear layers. One program sums an output from its first term to its last, so other rows cannot change it.

Gradients need only be the same on every run, so their products are left to cuBLAS.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.compact import Stored, operand, raw
from tandem.kernels.gpu.common import Scalar, dot, launch
from tandem.kernels.gpu.dequantize import decode, decoded_tile, format_of
from tandem.kernels.interface import accumulates_in_place, compute_type, differentiable
from tandem.kernels.quantized import Quantized

# A decode step needs small tiles to occupy the device. Both 16-bit tilings take the same steps along the sum.
FEW_ROWS = 256
SMALL = {"ROWS": 64, "COLUMNS": 64, "TERMS": 64, "num_warps": 4, "num_stages": 4}
LARGE = {"ROWS": 128, "COLUMNS": 128, "TERMS": 64, "num_warps": 8, "num_stages": 3}
FLOAT32 = {"ROWS": 64, "COLUMNS": 64, "TERMS": 16, "num_warps": 4, "num_stages": 2}
ALIGNED = 16  # a launch stores whole vectors only if the rows of all its outputs are a multiple of so many apart
# Hopper's and Blackwell's tensor cores read a weight from shared memory. Others take it in registers, where Triton
# orders the terms of a tile that was decoded in place otherwise than those of one that was loaded.
SAME_ORDER_WHEN_DECODED = (9, 10)  # major compute capabilities
BAND = tl.constexpr(8)  # rows of tiles that run together, and so share their columns in the L2 cache


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` in the compute type."""
    return linears(x, [weight], [bias])[0]


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Compute `linear` for several layers that share an input, with the same bits.

    Layers that are stored alike take one launch, which reads each weight where it is.
    """
    rows = x.to(compute_type(x)).reshape(-1, x.shape[-1])
    if differentiable(rows, *weights, *biases):
        outputs = _Linears.apply(rows, *weights, *biases)
    else:
        outputs = _forward(rows, weights, biases)
    return [y.view(*x.shape[:-1], y.shape[1]) for y in outputs]


def _forward(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    outputs = tuple(_new_output(x, len(weight), joined=len(weights) > 1) for weight in weights)
    alike: dict[Any, list[tuple[Stored, Tensor | None, Tensor]]] = {}
    for weight, bias, out in zip(weights, biases, outputs, strict=True):
        if weight.shape[1] != x.shape[1]:
            raise ValueError(f"cannot multiply {tuple(x.shape)} by the transpose of {tuple(weight.shape)}")
        matrix = operand(weight, x.dtype)
        if isinstance(matrix, Quantized) and (matrix.transposed or _decodes_first(x)):
            matrix = decode(matrix, x.dtype)
        bias_type = None if bias is None else bias.dtype
        kind = *format_of(matrix).values(), raw(matrix).dtype, raw(matrix).stride(), bias_type
        alike.setdefault(kind, []).append((matrix, None if bias is None else bias.contiguous(), out))
    for layers in alike.values():
        _multiply(x, *zip(*layers, strict=True))
    return outputs


def _decodes_first(x: Tensor) -> bool:
    """Whether to decode a matrix once, and not in the product for every tile of rows. That must not change a bit."""
    return len(x) > FEW_ROWS and (x.is_cpu or torch.cuda.get_device_capability(x.device)[0] in SAME_ORDER_WHEN_DECODED)


def _new_output(x: Tensor, width: int, *, joined: bool) -> Tensor:
    """Allocate a layer's output. That of an adapter is padded, so that it does not slow the layers joined with it."""
    pitch = triton.cdiv(width, ALIGNED) * ALIGNED if joined and width < SMALL["COLUMNS"] else width
    out = x.new_empty(len(x), pitch)
    return out if pitch == width else out[:, :width].detach()


def _multiply(x: Tensor, matrices: tuple[Stored, ...], biases: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    tile = FLOAT32 if x.dtype == torch.float32 else SMALL if len(x) <= FEW_ROWS else LARGE
    widths = tuple(out.shape[1] for out in outputs)
    pitches = tuple(out.stride(0) for out in outputs)
    tiles_across = sum(triton.cdiv(width, tile["COLUMNS"]) for width in widths)
    launch(
        _matmul, (triton.cdiv(len(x), tile["ROWS"]) * tiles_across,),
        x, tuple(map(raw, matrices)), None if biases[0] is None else biases, outputs, widths, pitches,
        *x.shape, *x.stride(), *raw(matrices[0]).stride(), **format_of(matrices[0]), **tile,
    )  # fmt: skip


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        ctx.weights = parameters[:count]  # not through save_for_backward, whose copy under checkpointing has no `grad`
        ctx.save_for_backward(x if any(weight.requires_grad for weight in ctx.weights) else None)
        return _forward(x, ctx.weights, parameters[count:])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        needed = ctx.needs_input_grad
        dx = None
        d_weights = []
        d_biases = []
        for index, (weight, dy) in enumerate(zip(ctx.weights, incoming, strict=True), start=1):
            if needed[0]:
                matrix = operand(weight, dy.dtype)
                matrix = decode(matrix, dy.dtype) if isinstance(matrix, Quantized) else matrix.to(dy.dtype)
                dx = dy @ matrix if dx is None else dx.addmm_(dy, matrix)
            d_weights.append(_weight_gradient(dy, x, weight) if needed[index] else None)
            d_biases.append(dy.sum(0, dtype=torch.float32) if needed[index + len(incoming)] else None)
        return dx, *d_weights, *d_biases


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    """Compute `dy.T @ x` without rounding it to the compute type. None if it was added to `weight.grad` instead."""
    total = weight.grad if accumulates_in_place(weight) else None
    if x.is_cpu:  # Triton's interpreter; only cuBLAS multiplies in one type and sums in another
        dy = dy.to(weight.dtype)
        x = x.to(weight.dtype)
    mixed: dict[str, Any] = {} if x.dtype == weight.dtype else {"out_dtype": weight.dtype}
    if total is None or (mixed and not _adds_mixed_products(x.device)):
        return torch.mm(dy.T, x, **mixed)
    torch.addmm(total, dy.T, x, out=total, **mixed)
    return None


@functools.cache
def _adds_mixed_products(device: torch.device) -> bool:
    """Whether PyTorch adds a product of 16-bit matrices to a float32 one. Some of its versions refuse."""
    total = torch.zeros(8, 8, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, total.bfloat16(), total.bfloat16(), out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True


@triton.jit
def _matmul(
    x: tl.tensor, matrices: tl.tuple, biases: tl.tuple, outputs: tl.tuple, widths: tl.tuple, pitches: tl.tuple,
    rows: Scalar, terms: Scalar, x_row: Scalar, x_term: Scalar, matrix_row: Scalar, matrix_term: Scalar,
    FORMAT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles of all the layers' outputs lie side by side, and each program computes one."""
    tiles_across = 0
    for layer in tl.static_range(len(widths)):
        tiles_across += (widths[layer] + COLUMNS - 1) // COLUMNS
    band = tl.program_id(0) // (BAND * tiles_across)
    place = tl.program_id(0) % (BAND * tiles_across)
    height = tl.minimum((rows + ROWS - 1) // ROWS - band * BAND, BAND)

    tile = place // height
    matrix = matrices[0]
    out = outputs[0]
    columns = widths[0]
    pitch = pitches[0]
    if biases is not None:
        bias = biases[0]
    for layer in tl.static_range(1, len(widths)):
        passed = (columns + COLUMNS - 1) // COLUMNS
        later = tile >= passed
        tile -= tl.where(later, passed, 0)
        matrix = tl.where(later, matrices[layer], matrix)
        out = tl.where(later, outputs[layer], out)
        columns = tl.where(later, widths[layer], columns)
        pitch = tl.where(later, pitches[layer], pitch)
        if biases is not None:
            bias = tl.where(later, biases[layer], bias)

    row = ((band * BAND + place % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    own = (tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    column = own[None, :]
    term = tl.arange(0, TERMS)
    lefts = x + row * x_row + term[None, :] * x_term
    rights = matrix + column * matrix_row + term[:, None] * matrix_term
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, terms, TERMS):
        left = tl.load(lefts, (row < rows) & (term[None, :] < terms - done), 0.0)
        if FORMAT != "plain":
            values = decoded_tile(matrix + own * matrix_row, own < columns, terms, done, TERMS, FORMAT, BLOCK)
            right = tl.trans(values.to(left.dtype))
        else:
            right = tl.load(rights, (column < columns) & (term[:, None] < terms - done), 0.0)
            if right.dtype != left.dtype:
                right = right.to(tl.float32).to(left.dtype)
            rights += TERMS * matrix_term
        total = dot(left, right, total)
        lefts += TERMS * x_term
    if biases is not None:
        total += tl.load(bias + column, column < columns, 0.0).to(tl.float32)
    tl.store(out + row * pitch + column, total, (row < rows) & (column < pitch))
