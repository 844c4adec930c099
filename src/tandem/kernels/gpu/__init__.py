"""Exact kernels for NVIDIA GPUs, in Triton. No result depends on batch shape, and no gradient uses atomics."""

from tandem.kernels.gpu.activation import activate, gated, gated_linear
from tandem.kernels.gpu.attention import attention
from tandem.kernels.gpu.elementwise import elementwise
from tandem.kernels.gpu.embedding import embed
from tandem.kernels.gpu.expert_matmul import expert_linear
from tandem.kernels.gpu.matmul import linear, linears
from tandem.kernels.gpu.normalization import norm
from tandem.kernels.gpu.recurrence import causal_conv, linear_attention
from tandem.kernels.gpu.rotary import attention_inputs
from tandem.kernels.gpu.routing import router_softmax, weighted_sum
from tandem.kernels.gpu.sampling import sample
from tandem.kernels.gpu.softmax import token_logprobs, token_scores
from tandem.kernels.stock import adamw, gradient_norm, new_cache, new_gradient, release_memory, rotate

EXACT = True
ON_DEVICE = True

__all__ = [
    "EXACT",
    "ON_DEVICE",
    "activate",
    "adamw",
    "attention",
    "attention_inputs",
    "causal_conv",
    "elementwise",
    "embed",
    "expert_linear",
    "gated",
    "gated_linear",
    "gradient_norm",
    "linear",
    "linear_attention",
    "linears",
    "new_cache",
    "new_gradient",
    "norm",
    "release_memory",
    "rotate",
    "router_softmax",
    "sample",
    "token_logprobs",
    "token_scores",
    "weighted_sum",
]
