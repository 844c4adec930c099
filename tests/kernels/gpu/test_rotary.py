"""The kernel that normalizes and rotates queries and keys, and writes the cache."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tandem.kernels import CacheWrite, Heads, gpu, stock
from tests.kernels.gpu.comparing import TOLERANCE, both_types
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("simulated_gpu")


def projected(tokens, key_heads, size, dtype):
    """Queries, keys and values that are columns of one matrix, as a model with one projection for all has them."""
    parts = torch.randn(tokens, 5 * key_heads, size).to(dtype).split([3 * key_heads, key_heads, key_heads], dim=1)
    return [part.transpose(0, 1) for part in parts]


def separately(heads, cos, sin):
    x = heads.x if heads.weight is None else stock.norm(heads.x, heads.weight, None, heads.eps, False)
    return stock.rotate(x, cos.double(), sin.double())


@both_types
@settings(max_examples=4)
@given(st.integers(1, 30), st.integers(1, 2), st.sampled_from([4, 20, 128]), st.booleans(), st.booleans())
@example(9, 2, 80, True, True)
def test_the_result_and_its_gradients(dtype, tokens, key_heads, size, query_norm, key_norm):
    query, key, value = projected(tokens, key_heads, size, dtype)
    cos, sin = torch.randn(2, tokens, size)  # unequal in the two halves, so that a mix-up shows
    inputs = [query, torch.randn(size) if query_norm else None, key, torch.randn(size) if key_norm else None]
    incoming = [torch.randn(x.shape).to(dtype) for x in (query, key)]

    def results(function, convert):
        leaves = [None if x is None else convert(x).detach().requires_grad_() for x in inputs]
        outputs = function(Heads(*leaves[:2], 0.1), Heads(*leaves[2:], 0.3))
        gradients = torch.autograd.grad(outputs, [x for x in leaves if x is not None], [*map(convert, incoming)])
        return [output.detach() for output in outputs] + list(gradients)

    found = results(lambda *both: gpu.attention_inputs(*both, value, cos, sin, None)[:2], lambda x: x)
    expected = results(lambda *both: [separately(heads, cos, sin) for heads in both], torch.Tensor.double)
    assert found[0].dtype == found[1].dtype == dtype
    assert max(map(relative_error, found, expected)) < TOLERANCE[dtype]


@both_types
def test_the_cache_gets_the_bits_of_training_in_its_rows_and_no_others(dtype):
    query, key, value = projected(40, 2, 24, dtype)
    value = value[..., :10]
    cos, sin = torch.randn(2, 40, 24)
    weight = torch.randn(24)
    trained = gpu.attention_inputs(Heads(query, weight, 0.1), Heads(key, weight, 0.1), value, cos, sin, None)

    tokens = [39, 0, 17]
    rows = torch.tensor([[5, -1], [0, -1], [8, -1]])[:, 0]
    cache = CacheWrite(torch.zeros(2, 9, 24, dtype=dtype), torch.zeros(2, 9, 10, dtype=dtype), rows)
    heads = [Heads(x[:, tokens], weight, 0.1) for x in (query, key)]
    queries, *cached = gpu.attention_inputs(*heads, value[:, tokens], cos[tokens], sin[tokens], cache)
    assert torch.equal(queries, trained[0][:, tokens])
    for found, whole in zip(cached, trained[1:], strict=True):
        assert torch.equal(found, torch.zeros_like(found).index_copy_(1, rows, whole[:, tokens]))


def test_shapes_that_do_not_fit_are_refused():
    query, key, value = projected(3, 1, 8, torch.float32)
    cos, sin = torch.randn(2, 3, 8)
    narrow = CacheWrite(torch.zeros(1, 9, 6), torch.zeros(1, 9, 8), torch.arange(3))
    for keys, cache in [(Heads(key[:, :2]), None), (Heads(key, torch.ones(4)), None), (Heads(key), narrow)]:
        with pytest.raises(ValueError, match="cannot rotate"):
            gpu.attention_inputs(Heads(query), keys, value, cos, sin, cache)
