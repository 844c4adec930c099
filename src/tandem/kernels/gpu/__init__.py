"""Exact kernels for NVIDIA GPUs, in Triton. No result depends on batch shape, and no gradient uses atomics."""

from tandem.kernels.gpu.activation import activate, gated_linear
from tandem.kernels.gpu.attention import attention
from tandem.kernels.gpu.matmul import linear
from tandem.kernels.gpu.normalization import norm
from tandem.kernels.gpu.sampling import sample
from tandem.kernels.gpu.softmax import token_logprobs
from tandem.kernels.stock import adamw, gradient_norm  # fused, and the same on every run

EXACT = True
ON_DEVICE = True

__all__ = [
    "EXACT",
    "ON_DEVICE",
    "activate",
    "adamw",
    "attention",
    "gated_linear",
    "gradient_norm",
    "linear",
    "norm",
    "sample",
    "token_logprobs",
]
