"""What the kernels share: how they start, and a few pieces of arithmetic."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

# Not `int`: Triton would take that to mean 32 bits, and would no longer notice a stride of 1.
Scalar = tl.tensor
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """Launch a kernel.

    The compiler may not fuse multiplies into adds: it could do so in one copy of an expression and not another.
    """
    if all(grid):
        kernel[grid](*arguments, enable_fp_fusion=False, **settings)


def aligned(x: Tensor) -> Tensor:
    """Return the tensor, contiguous and on a 16-byte boundary.

    Triton deals a row out to its threads by the row's alignment, which would otherwise change the order of a sum.
    """
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`. Float32 operands keep all their bits."""
    if INTERPRETED:  # there `tl.dot` is NumPy's, whose bits depend on a row's place in the tile
        total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """`SOFTCAP * tanh(scores / SOFTCAP)`, or the scores themselves with a cap of 0."""
    if SOFTCAP > 0:
        decay = tl.exp(tl.abs(scores) * (-2.0 / SOFTCAP))
        scores = tl.where(scores < 0, -SOFTCAP, SOFTCAP) * ((1.0 - decay) / (1.0 + decay))
    return scores


@triton.jit
def through_cap(gradient: tl.tensor, scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """The gradient before the cap, from that of the capped `scores`."""
    if SOFTCAP > 0:
        gradient = gradient * (1.0 - scores * scores * (1.0 / (SOFTCAP * SOFTCAP)))
    return gradient
