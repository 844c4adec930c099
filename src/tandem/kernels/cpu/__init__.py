"""Exact kernels for the CPU. No result depends on batch shape or thread count, nor in float32 on the processor.

In bfloat16 only the matrix products change, by rounding their inputs. Every kernel's result is float32.
"""

from tandem.kernels.cpu.activation import activate, gated
from tandem.kernels.cpu.convolution import causal_conv
from tandem.kernels.cpu.elementwise import elementwise
from tandem.kernels.cpu.embedding import embed
from tandem.kernels.cpu.experts import expert_linear
from tandem.kernels.cpu.linear_layers import gated_linear, linear
from tandem.kernels.cpu.memory import new_cache, new_gradient, release_memory
from tandem.kernels.cpu.normalization import norm
from tandem.kernels.cpu.optimizer import adamw, gradient_norm
from tandem.kernels.cpu.recurrence import linear_attention
from tandem.kernels.cpu.rotary import rotate
from tandem.kernels.cpu.routing import router_softmax
from tandem.kernels.cpu.sampling import sample
from tandem.kernels.cpu.softmax import token_logprobs, token_scores
from tandem.kernels.cpu.span_attention import attention
from tandem.kernels.stock import weighted_sum

EXACT = True

__all__ = [
    "EXACT",
    "activate",
    "adamw",
    "attention",
    "causal_conv",
    "elementwise",
    "embed",
    "expert_linear",
    "gated",
    "gated_linear",
    "gradient_norm",
    "linear",
    "linear_attention",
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
