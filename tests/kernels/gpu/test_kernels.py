"""Each Triton kernel in the interpreter: against float64, and the same bits for a row in any batch."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.kernels import Draws, LogitTransform, Penalties, gpu, stock
from tandem.kernels.compact import compact, stored, widened
from tandem.kernels.gpu import matmul, softmax
from tandem.kernels.quantized import Quantized
from tests.kernels.draws import check_never_drawn
from tests.kernels.formats import in_fewer_bits
from tests.kernels.gpu.comparing import both_types, compare
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("simulated_gpu")


def same_bits_in_any_batch(function, rows, dtype):
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        whole = function(rows.clone())
        for part in (slice(0, 1), slice(len(rows) - 1, None), slice(1, 4), slice(3, None, 2)):
            assert torch.equal(function(rows[part].clone()), whole[part])


@both_types
@settings(max_examples=8)
@given(st.integers(1, 150), st.integers(1, 140), st.integers(1, 140), st.booleans())
def test_linear(dtype, rows, inputs, outputs, transposed):
    weight = torch.randn(inputs, outputs).T if transposed else torch.randn(outputs, inputs)  # as GPT-2 keeps it
    compare("linear", [torch.randn(1, rows, inputs), weight, torch.randn(outputs)], dtype)


@both_types
def test_linear_in_every_tiling_and_past_a_band_of_tiles(dtype):
    x, weight = torch.randn(1100, 70), torch.randn(130, 70)
    compare("linear", [x, weight, None], dtype)
    same_bits_in_any_batch(lambda rows: gpu.linear(rows, weight, None), x[: matmul.FEW_ROWS + 5], dtype)


@both_types
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "nf4", "fp8", "mxfp4"])
def test_a_weight_in_fewer_bits_gives_the_bits_of_its_float32_values(dtype, kind):
    depth = 128 if kind == "nf4" else 160  # its last tile and block are cut short
    weight = compact(in_fewer_bits(torch.randn(70, depth), kind))
    for rows in (3, matmul.FEW_ROWS + 1)[: 1 + (dtype == torch.bfloat16)]:
        x = torch.randn(rows, depth, requires_grad=True)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            outputs = [gpu.linear(x, values, None) for values in (weight, widened(weight))]
        assert torch.equal(*outputs)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs))
    assert isinstance(stored(weight), Quantized) or stored(weight).dtype == kind


@pytest.mark.parametrize(
    ("kinds", "launches"), [([torch.float32] * 3, 1), (["nf4"] * 3, 1), (["nf4", torch.float16, "nf4"], 2)]
)
def test_layers_that_share_an_input_take_one_launch(kinds, launches, monkeypatch):
    x = torch.randn(1, 5, 64, requires_grad=True)
    weights = [
        compact(in_fewer_bits(torch.randn(size, 64), kind)) for size, kind in zip((130, 1, 64), kinds, strict=True)
    ]
    biases = [torch.randn(len(weight)) for weight in weights]
    leaves = [x, *(tensor.requires_grad_() for tensor in (*weights, *biases))]
    with torch.autocast("cpu"):
        apart = [gpu.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        monkeypatch.setattr(matmul, "launch", Mock(wraps=matmul.launch))
        joined = gpu.linears(x, weights, biases)
    assert all(map(torch.equal, joined, apart)) and matmul.launch.call_count == launches
    gradients = [torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves) for outputs in (joined, apart)]
    assert all(relative_error(*pair) < 0.01 for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize(("rows", "format"), [(matmul.FEW_ROWS, "NF4"), (matmul.FEW_ROWS + 1, "plain")])
def test_a_matrix_is_decoded_before_a_product_with_many_rows(rows, format, monkeypatch):
    monkeypatch.setattr(matmul, "launch", Mock())
    gpu.linear(torch.randn(rows, 64), compact(in_fewer_bits(torch.randn(8, 64), "nf4")), None)
    assert matmul.launch.call_args.kwargs["FORMAT"] == format


def test_weight_gradients_are_added_in_place():
    ids = torch.tensor([[3, 0, 3, 5]])
    gradients = []
    for kernels in (gpu, stock):
        torch.manual_seed(0)
        weight = torch.randn(9, 16, requires_grad=True)
        weight.grad = torch.ones(9, 16)
        arrived = []
        weight.register_hook(arrived.append)
        kernels.linear(kernels.embed(ids, weight, 0), weight, None).sin().sum().backward()
        assert any(gradient is not None for gradient in arrived) == (kernels is stock)
        gradients.append(weight.grad)
    assert relative_error(*gradients) < 3e-6


def test_the_interpreter_as_it_comes_gives_every_row_the_same_bits_too():
    script = """
import torch
from tandem.kernels import gpu
x, weight = torch.randn(1, 40), torch.randn(50, 40)
y = gpu.linear(x.repeat(64, 1), weight, None)
assert (y == y[0]).all() and (y - x @ weight.T).abs().max() < 1e-4
"""
    subprocess.run([sys.executable, "-c", script], check=True)  # with the fixture's TRITON_INTERPRET


def test_linear_takes_no_rows_and_refuses_wrong_shapes():
    assert gpu.linear(torch.randn(1, 0, 8), torch.randn(5, 8), None).shape == (1, 0, 5)
    with pytest.raises(ValueError, match="cannot multiply"):
        gpu.linear(torch.randn(2, 7), torch.randn(5, 8), None)


@both_types
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(150, 100), (11, 2100)])
def test_norm(dtype, center, rows, size):
    x, weight, bias = torch.randn(rows, size) + 0.5, torch.randn(size), torch.randn(size) if center else None
    compare("norm", [x, weight, bias, 1e-2, center], dtype)
    same_bits_in_any_batch(lambda rows: gpu.norm(rows, weight, bias, 1e-6, center), x, dtype)


@both_types
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations(dtype, kind):
    gate, up, weight = (3 * torch.randn(23, 50)).to(dtype), torch.randn(23, 50).to(dtype), torch.randn(9, 50)
    gate[0, :2] = torch.tensor([-200, 200])
    compare("activate", [gate, kind], dtype)
    compare("gated_linear", [gate, up, kind, weight, None], dtype)
    same_bits_in_any_batch(lambda rows: gpu.activate(rows, kind), gate, dtype)


@both_types
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0)])
def test_log_probabilities_and_the_samplers_own(dtype, transform):
    logits = (4 * torch.randn(5, softmax.LARGEST_BLOCK + 77)).to(dtype)
    draws = Draws(
        torch.tensor([0.0, 0.3, 0.5, 0.9, 0.9999]), torch.full((5,), 0.7), torch.ones(5), torch.zeros(5).long()
    )
    tokens, logprobs, _ = gpu.sample(logits, transform, draws)
    assert torch.equal(logprobs, gpu.token_logprobs(logits, tokens, transform, 0.7))
    compare("token_logprobs", [logits, tokens, transform, 0.7], dtype)
    compare("token_scores", [logits[:2], tokens[:2], transform, 0.7], dtype)
    same_bits_in_any_batch(
        lambda rows: gpu.token_logprobs(rows, tokens[:1].expand(len(rows)), transform, 2), logits, dtype
    )


@settings(max_examples=12)
@given(st.integers(2, 150), st.sampled_from([1.0, 0.9, 0.3, 1e-6]), st.sampled_from([0, 1, 5, 10_000]))
def test_the_sampler_draws_what_pytorch_draws(size, top_p, top_k):
    logits, temperature = 3 * torch.randn(3, size), torch.tensor([0.0, 0.6, 1.7])
    draws = Draws(torch.randn(3).sigmoid(), temperature, torch.full((3,), top_p), torch.full((3,), top_k))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(softmax, "LARGEST_BLOCK", 64)
        tokens, logprobs, entropy = gpu.sample(logits, LogitTransform(), draws)
    expected = (logits.double() / temperature.where(temperature > 0, 1)[:, None]).log_softmax(-1)
    assert torch.equal(tokens, stock.sample(logits, LogitTransform(), draws)[0])
    assert (logprobs - expected[range(3), tokens]).abs().max() < 1e-5
    assert (entropy - torch.special.entr(expected.exp()).sum(-1)).abs().max() < 1e-5


@pytest.mark.parametrize("min_p", [0.0, 0.2])
def test_min_p_and_penalties_draw_what_pytorch_draws(min_p):
    logits, transform = 3 * torch.randn(12, 40), LogitTransform(0.8, 9.0)
    penalties = Penalties(torch.tensor([1.0, 2.5, 0.7]).repeat(4), logits.topk(4).indices[:, [0, 3, 0]])
    temperature = torch.tensor([0.0, 0.6, 1.7, 3.0]).repeat(3)
    plain = Draws(torch.rand(12), temperature, torch.full((12,), 0.95), torch.zeros(12).long())
    draws = replace(plain, min_p=torch.full((12,), min_p), penalties=penalties)
    found, expected = (kernels.sample(logits, transform, draws) for kernels in (gpu, stock))
    torch.testing.assert_close(found, expected)
    for without in (replace(draws, penalties=None), replace(draws, min_p=0.2 - draws.min_p)):
        assert not torch.equal(found[0], stock.sample(logits, transform, without)[0])


def test_the_sampler_at_the_edges():
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[-inf, 1, 2, -inf], [-inf, 1, 2, -inf], [0, 2, 2, 1], [0, nan, 1, 0], [0, inf, 1, 0]])
    uniform, temperature = torch.tensor([0, 1 - 2**-24, 0.9, 0.5, 0.5]), torch.tensor([1.0, 1, 0, 1, 1])
    tokens, logprobs, _ = gpu.sample(
        logits, LogitTransform(), Draws(uniform, temperature, torch.ones(5), torch.zeros(5).long())
    )
    assert tokens[:3].tolist() == [1, 2, 1] and tokens.min() >= 0 and tokens.max() < 4
    assert logprobs.isfinite().tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("temperature", [0.0, 50.0])
def test_the_token_for_images_is_never_drawn_but_keeps_its_share(temperature):
    check_never_drawn(gpu, temperature)
