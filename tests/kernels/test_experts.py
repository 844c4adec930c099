"""The kernels for mixtures of experts, on the CPU and in stock operations: against float64, and in any batch."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.kernels import cpu, stock
from tandem.kernels.compact import compact
from tandem.kernels.cpu.memory import MemoryPool
from tandem.kernels.cpu.tape import Tape
from tandem.kernels.routes import Routes
from tests.kernels.routes import by_copying_experts, part_of, random_routes
from tests.kernels.test_cpu import assert_right_at_any_thread_count, randn, seeds


@given(seeds, st.integers(1, 330), st.integers(1, 3), st.integers(1, 70), st.integers(1, 300), st.booleans())
def test_expert_linear(seed, tokens, k, outputs, inputs, shares_rows):
    routes = random_routes(seed, tokens, k, 5)
    x, weight = randn(seed, (tokens, 1 if shares_rows else k, inputs), (5, outputs, inputs))
    whole = assert_right_at_any_thread_count(lambda kernels, *pair: kernels.expert_linear(*pair, routes), [x, weight])
    for part in (slice(-1, None), slice(tokens // 2 + 1)):
        assert torch.equal(cpu.expert_linear(x[part], weight, part_of(routes, part)), whole[part])
    assert torch.equal(cpu.expert_linear(x, weight.mT.contiguous().mT, routes), whole)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_stock_product_is_that_of_each_routes_own_expert(resident, rows):
    routes = replace(random_routes(0, 9, 3, 7), resident=resident)
    x, weight = (tensor.double() for tensor in randn(0, (9, rows, 5), (7, 4, 5)))
    assert torch.allclose(stock.expert_linear(x, weight, routes), by_copying_experts(x, weight, routes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frozen_experts_in_16_bits_give_the_bits_of_their_float32_values(dtype):
    routes = random_routes(0, 40, 2, 5)
    x, weight, dy = randn(0, (40, 1, 300), (5, 70, 300), (40, 2, 70))
    results = []
    for stored in (compact(weight.to(dtype)), weight.to(dtype).float()):
        y = cpu.expert_linear(x.requires_grad_(), stored, routes)
        results.append([y, *torch.autograd.grad(y, x, dy)])
    assert all(map(torch.equal, *results))


def test_a_second_gradient_is_added_in_place():
    routes = random_routes(0, 40, 2, 5)
    x, weight = randn(0, (40, 1, 30), (5, 7, 30))
    cpu.expert_linear(x, weight.requires_grad_(), routes).sum().backward()
    first = weight.grad.clone()
    assert torch.autograd.grad(cpu.expert_linear(x, weight, routes).sum(), weight, allow_unused=True) == (None,)
    assert torch.equal(weight.grad, 2 * first)


@pytest.mark.parametrize(("x", "weight"), [((4, 3, 6), (5, 7, 6)), ((4, 2, 6), (4, 7, 6)), ((4, 2, 6), (5, 6, 7))])
def test_shapes_that_do_not_fit_the_routes_are_refused(x, weight):
    with pytest.raises(ValueError, match="4 tokens that each choose 2 of 5"):
        cpu.expert_linear(torch.ones(x), torch.ones(weight), random_routes(0, 4, 2, 5))


@given(seeds, st.integers(1, 40), st.integers(1, 300))
def test_router_softmax(seed, rows, size):
    (x,) = randn(seed, (rows, size), scale=4.0)
    x[:, 1::3] = -torch.inf  # as routers mask the experts that they rule out
    whole = assert_right_at_any_thread_count(lambda kernels, x: kernels.router_softmax(x), [x])
    assert torch.equal(cpu.router_softmax(x[-1:]), whole[-1:])


def test_a_tokens_experts_are_added_from_first_to_last():
    rows = torch.tensor([[2.0**24, 0.5, 0.5, -(2.0**24), 3.0]]).expand(33, 5).T[None]
    assert cpu.weighted_sum(rows, torch.full((1, 5), 2.0)).tolist() == [[6.0] * 33]


@torch.inference_mode()
def test_a_tape_follows_new_choices():
    x, weight = randn(0, (8, 20), (5, 20, 20))

    def layer():
        choices = cpu.router_softmax(cpu.linear(x, weight[0, :5], None)).sort(descending=True).indices[:, :2]
        return cpu.expert_linear((x + 1)[:, None], weight, Routes(choices, 5))

    tape = Tape(layer, MemoryPool())
    for seed in (1, 2):
        x.copy_(*randn(seed, x.shape))
        assert tape.obstacle is None and torch.equal(tape.replay(), layer())
