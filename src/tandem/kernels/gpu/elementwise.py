"""Elementwise functions, computed in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.elementwise import WithGradient
from tandem.kernels.gpu.common import Scalar, capped, launch
from tandem.kernels.interface import Elementwise

BLOCK = tl.constexpr(1024)


def elementwise(x: Tensor, kind: Elementwise) -> Tensor:
    """Apply a function to each element."""
    return WithGradient.apply(x.contiguous(), kind, _computed)


def _computed(x: Tensor, kind: Elementwise) -> Tensor:
    y = torch.empty_like(x)
    launch(_apply, (triton.cdiv(x.numel(), BLOCK.value),), x, y, x.numel(), KIND=kind)
    return y


@triton.jit(do_not_specialize=["size"])
def _apply(x: tl.tensor, y: tl.tensor, size: Scalar, KIND: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size, 1.0).to(tl.float32)
    if KIND == "sigmoid":
        result = 1.0 / (1.0 + tl.exp(-values))
    elif KIND == "tanh":
        result = capped(values, 1.0)
    elif KIND == "exp":
        result = tl.exp(values)
    elif KIND == "log":
        result = tl.log(values)
    else:  # the quotient makes up for the rounding of `1 + small`
        small = tl.exp(-tl.abs(values))
        rounded = (1.0 + small) - 1.0
        result = tl.maximum(values, 0.0) + tl.where(rounded == 0, small, tl.log(1.0 + small) * (small / rounded))
    tl.store(y + at, result, at < size)
