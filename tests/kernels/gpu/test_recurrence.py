"""The Triton kernels of recurrent layers and sinks, against float64 and against themselves in other pieces."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tandem.kernels import KeySpans, Recurrence, gpu
from tests.kernels.gpu.comparing import both_types, compare
from tests.kernels.recurrences import by_definition, forest, in_one_pass, in_pieces, random_recurrence

pytestmark = pytest.mark.usefixtures("simulated_gpu")
SEGMENTS, PATHS = forest([(2, []), (5, [1, 4])])


@both_types
@pytest.mark.parametrize("delta", [True, False])
def test_linear_attention(delta, dtype):
    query, key, value, *gates = random_recurrence(SEGMENTS.tokens, 1, 2, 48, 16)
    inputs = Recurrence(query.to(dtype), key.to(dtype), value.to(dtype), *gates)
    kernels = SimpleNamespace(run=lambda *parts: in_one_pass(gpu, Recurrence(*parts), SEGMENTS, delta))
    compare("run", inputs, dtype, kernels, lambda *parts: by_definition(Recurrence(*parts), PATHS, delta))
    assert torch.equal(in_pieces(gpu, inputs, PATHS[-1], 2, delta), kernels.run(*inputs)[PATHS[-1]])


@both_types
def test_causal_conv(dtype):
    table, taps, _ = SEGMENTS.taps(4)
    inputs = F.pad(torch.randn(SEGMENTS.tokens, 600), (0, 0, 0, 3 * len(table))).to(dtype)
    compare("causal_conv", [inputs, taps, torch.randn(4, 600)], dtype)


@both_types
@pytest.mark.parametrize("kind", ["sigmoid", "tanh", "exp", "log", "softplus"])
def test_elementwise(kind, dtype):
    x = torch.rand(3, 500) + 0.1 if kind == "log" else torch.randn(3, 500)
    compare("elementwise", [x.to(dtype), kind], dtype)


@both_types
def test_attention_with_sinks(dtype):
    spans = KeySpans(torch.tensor([[0, 0, 0, row + 1] for row in range(9)]))
    heads = [torch.randn(count, 9, 16).to(dtype) for count in (4, 2, 2)]
    compare("attention", [*heads, spans, 0.2, 0.0, torch.randn(4)], dtype)
