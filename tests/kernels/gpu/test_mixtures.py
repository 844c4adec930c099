"""Mixtures of experts in Triton's interpreter: each kernel, and whole models."""

import copy

import pytest
import torch

from tandem.errors import InputError
from tandem.kernels import flash, gpu
from tandem.kernels.compact import compact, widened
from tandem.kernels.gpu import expert_matmul
from tandem.model import expert_trials, selfcheck, trials
from tandem.types import Request, Sampling, Tokens
from tests import support
from tests.kernels.formats import in_fewer_bits
from tests.kernels.gpu.comparing import both_types, compare
from tests.kernels.gpu.simulation import Recording
from tests.kernels.gpu.test_models import SMALLEST, _less_to_interpret, gap, generate  # noqa: F401
from tests.kernels.routes import by_copying_experts, part_of, random_routes
from tests.model.mixtures import MIXTURES, with_trained_adapters
from tests.support import gradient_of, policy_of, random_trees, relative_error, slow, tiny_model

pytestmark = pytest.mark.usefixtures("simulated_gpu")


@both_types
@pytest.mark.parametrize(("tokens", "rows", "experts"), [(1, 1, 3), (70, 2, 11)])
def test_expert_linear(dtype, tokens, rows, experts):
    arguments = [torch.randn(tokens, rows, 70), torch.randn(experts, 20, 70), random_routes(0, tokens, 2, experts)]
    compare("expert_linear", arguments, dtype, reference=by_copying_experts)


def test_a_route_has_the_same_bits_in_any_batch_and_tiling():
    tokens = 3 * expert_matmul.FEW_ROUTES // 2 + 1
    x, weight, routes = torch.randn(tokens, 1, 20), torch.randn(3, 20, 130).mT, random_routes(0, tokens, 2, 3)
    compare("expert_linear", [x, weight, routes], torch.bfloat16, reference=by_copying_experts)
    with torch.autocast("cpu"):
        whole = gpu.expert_linear(x, weight, routes)
        for part in (slice(-1, None), slice(3, None, 5)):
            assert torch.equal(gpu.expert_linear(x[part], weight, part_of(routes, part)), whole[part])


@both_types
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "fp8", "mxfp4"])
def test_frozen_experts_in_fewer_bits_give_the_bits_of_their_float32_values(dtype, kind):
    x, routes = torch.randn(3, 1, 96, requires_grad=True), random_routes(0, 3, 2, 2)
    weight = in_fewer_bits(torch.randn(2, 9, 96), kind, block=32)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        outputs = [gpu.expert_linear(x, form, routes) for form in (compact(weight), widened(weight))]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs))


def test_a_second_gradient_is_added_in_place():
    x, weight, routes = torch.randn(5, 1, 20), torch.randn(9, 7, 20, requires_grad=True), random_routes(0, 5, 2, 9)
    gpu.expert_linear(x, weight, routes).sum().backward()
    first = weight.grad.clone()
    assert torch.autograd.grad(gpu.expert_linear(x, weight, routes).sum(), weight, allow_unused=True) == (None,)
    assert torch.equal(weight.grad, 2 * first)


@pytest.mark.parametrize(("rows", "size"), [(600, 2), (20, 60)])
def test_router_softmax(rows, size):
    x = torch.randn(rows, size) * 4
    x[:, 2::3] = -torch.inf
    compare("router_softmax", [x], torch.float32)
    assert torch.equal(gpu.router_softmax(x[-1:]), gpu.router_softmax(x)[-1:])


@both_types
@pytest.mark.parametrize("size", [1, 300])
def test_weighted_sum(dtype, size):
    rows, weights = torch.randn(7, 3, size).to(dtype), torch.rand(7, 3)
    compare("weighted_sum", [rows, weights], dtype, reference=lambda rows, weights: (weights[:, None] @ rows)[:, 0])
    assert torch.equal(gpu.weighted_sum(rows[5:], weights[5:]), gpu.weighted_sum(rows, weights)[5:])


@pytest.fixture(autouse=True)
def _fewer_routes_to_interpret(monkeypatch):
    monkeypatch.setattr(expert_trials, "TOKENS", 9)


@pytest.mark.parametrize(
    ("name", "dtype", "kernels", "adapters"),
    [
        slow("qwen3_moe", "bfloat16", gpu, False),
        ("mixtral", "bfloat16", flash, True),
        slow("mixtral", "float32", gpu, False),
        slow("mixtral", "bfloat16", gpu, True),
        slow("glm4_moe", "bfloat16", gpu, False),
    ],
)
def test_a_mixture_matches_transformers_and_decodes_in_graphs(name, dtype, kernels, adapters):
    model = tiny_model(name, **MIXTURES[name] | SMALLEST)
    model = with_trained_adapters(model) if adapters else model
    plain, policy = copy.deepcopy(model), policy_of(model, dtype=dtype, kernels="exact" if kernels.EXACT else "stock")
    assert policy.backend.kernels is kernels
    groups, tolerance = random_trees(0, [(7, [5, 1, 3]), (1, [4])]), 1e-5 if dtype == "float32" else 0.03
    expected, logprobs = torch.cat(support.padded_logprobs(plain, groups, 0.7)), policy.logprobs(groups, 0.7)
    torch.autograd.backward([expected.sum(), logprobs.sum()])
    assert relative_error(logprobs.detach(), expected.detach()) < tolerance
    assert relative_error(gradient_of(model), gradient_of(plain)) < tolerance

    replays = Recording.replays
    generated = generate(
        policy, [Request(Tokens([5, 6, 7]), 2, 0, Sampling(5)), Request(Tokens([8]), 1, 1, Sampling(3))]
    )
    assert gap(policy, generated) <= (0 if kernels.EXACT else 0.05) and Recording.replays > replays


def test_a_token_that_rounding_sends_to_another_expert_does_not_fail_the_start_up_check(monkeypatch):
    monkeypatch.setattr(trials, "DEVICE_PROMPT", 40)
    model = tiny_model("mixtral", seed=4, num_local_experts=8, num_hidden_layers=4)
    assert policy_of(model, dtype="bfloat16", kernels="stock").backend.kernels is flash


def with_a_wrong_gradient(x, weight, routes, multiply=gpu.expert_linear):
    return multiply(x, weight + (weight - weight.detach()), routes)


def varying_with_the_batch(x, softmax=gpu.router_softmax):
    return softmax(x * 2 if len(x) == trials.GRAPH_SLOTS else x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "broken", "reason"),
    [
        ("expert_linear", with_a_wrong_gradient, "experts' gradients came out"),
        ("router_softmax", varying_with_the_batch, "routing in decoding .* different bits"),
    ],
)
def test_the_start_up_check_finds_a_fault_that_only_a_mixture_meets(kernel, broken, reason, monkeypatch):
    monkeypatch.setattr(gpu, kernel, broken)
    monkeypatch.setattr(trials, "_check_against_float32", lambda *_: None)  # it is slow, and cannot see these
    monkeypatch.setattr(selfcheck, "check_against_transformers", lambda _: None)
    with pytest.raises(InputError, match=reason):
        policy_of(tiny_model("mixtral", **MIXTURES["mixtral"] | SMALLEST), dtype="bfloat16", kernels="exact")
