"""Mixtures of experts on the exact CPU kernels: their routers, their adapters, and what is left to stock operations."""

import copy
import logging

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.errors import InputError
from tandem.kernels import cpu
from tandem.model.exact.experts import expert_forwards
from tandem.model.policy import Policy
from tandem.model.reference import reference_for
from tandem.system.threads import threads
from tandem.types import Request, Sampling, Tokens
from tests.model.mixtures import MIXTURES, with_trained_adapters
from tests.support import (
    engine_of,
    generate,
    gradient_of,
    largest_gap,
    padded_logprobs,
    policy_of,
    random_trees,
    relative_error,
    tiny_model,
)

SHAPES = [(17, [9, 1, 21]), (1, [14, 2])]
IN_TEST_ARCHITECTURES = ("mixtral", "qwen3_moe", "phimoe")


def mixture(name, **options):
    return tiny_model(name, **MIXTURES[name] | options)


def assert_exact_and_right(model, caplog):
    """Against unmodified transformers and peft, at two thread counts, with checkpointing, and in replayed steps."""
    plain, policy, groups = copy.deepcopy(model), policy_of(model, kernels="exact"), random_trees(0, SHAPES)
    expected = torch.cat(padded_logprobs(plain, groups, 0.7))
    expected.sum().backward()
    gradients = []
    for count, each in ((1, policy), (3, Policy(model, policy.backend, activation_checkpointing=True))):
        model.zero_grad()
        with threads(count):
            logprobs = each.logprobs(groups, 0.7)
            logprobs.sum().backward()
        gradients.append(gradient_of(model))
        assert (logprobs - expected).abs().max() < 1e-4
    assert torch.equal(*gradients)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:  # one by one, for a router's gradient is a small part of the whole
            assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm() + 1e-5, name

    with caplog.at_level(logging.WARNING, "tandem"):
        (samples,) = generate(engine_of(policy, stop_ids=()), [Request(Tokens([5, 6, 7]), 3, 0, Sampling(16))])
    assert largest_gap(policy, [samples], 1.0, 40) == 0.0
    assert "cannot be replayed" not in caplog.text
    return policy


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("qwen2_moe", "glm4_moe") else pytest.mark.slow)
        for name in MIXTURES
        if name not in IN_TEST_ARCHITECTURES
    ],
)
def test_other_families(name, caplog):
    model = mixture(name)
    for buffer_name, buffer in model.named_buffers():
        if "correction_bias" in buffer_name:
            buffer.normal_(0, 0.1)
    assert_exact_and_right(model, caplog)


@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("glm4_moe", marks=pytest.mark.slow)])
def test_adapters_on_the_router_and_the_experts(name, caplog, monkeypatch):
    model, groups = with_trained_adapters(mixture(name)), random_trees(0, SHAPES)
    assert {"gate.weight", "gate_up_proj", "down_proj"} <= set(model.active_peft_config.target_parameters)
    policy = assert_exact_and_right(model, caplog)
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # how peft copies the experts
    without = policy_of(mixture(name)).logprobs(groups, 1.0)
    assert torch.equal(reference_for(policy).logprobs(groups, 1.0), without)
    assert not torch.equal(policy.logprobs(groups, 1.0), without)


def test_experts_with_biases_a_gate_of_their_own_and_transposed_weights():
    """Those of gpt-oss, whose attention keeps the whole model from the exact kernels."""
    model = tiny_model("gpt_oss", head_dim=16, num_local_experts=4, num_experts_per_tok=2, num_hidden_layers=1)
    adapters = peft.LoraConfig(r=2, target_modules=[], target_parameters=["down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, adapters)
    experts = model.get_decoder().layers[0].mlp.experts.requires_grad_()
    inputs = torch.randn(9, 48), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    results = []
    for forward in (expert_forwards(model, cpu)[experts], experts):
        experts.zero_grad()
        output = forward(*inputs)
        output.square().sum().backward()
        results.append([output.detach(), *(weight.grad for _, weight in sorted(experts.named_parameters()))])
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))


@pytest.fixture(scope="module")
def tied_router():
    """Its experts come in pairs with equal scores, so that each token's third choice is a tie."""
    policy = policy_of(mixture("qwen3_moe", num_experts=40), kernels="exact")
    for layer in policy.model.model.layers:
        layer.mlp.gate.weight.data[20:] = layer.mlp.gate.weight.data[:20]
    return policy


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 90), st.integers(1, 4))
def test_a_sample_has_the_same_bits_in_any_batch(tied_router, seed, budget, count):
    groups = random_trees(seed, SHAPES)
    with threads(count):
        in_parts = tied_router.row_logprobs(groups[::-1], 1.0, budget)
    assert in_parts == tied_router.row_logprobs(groups, 1.0, 1000)


@torch.no_grad()
def test_of_experts_with_equal_scores_the_first_is_chosen(tied_router):
    router = tied_router.model.model.layers[0].mlp.gate
    _, _, choices = expert_forwards(tied_router.model, cpu)[router](torch.randn(50, 48))
    assert (choices[:, [0, 2]] < 20).all() and torch.equal(choices[:, 1], choices[:, 0] + 20)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda scores: scores.erf(), "covers the `erf` in its MixtralTopKRouter"),
        (lambda scores: scores.add(scores, alpha=0.1), "covers the `add`"),
        (lambda scores: scores + 0 * scores.sum(0), "MixtralTopKRouter sums over something else"),
    ],
)
def test_a_router_with_other_arithmetic_runs_on_stock_operations(change, reason, monkeypatch):
    model = mixture("mixtral", num_hidden_layers=1)
    kind = type(model.model.layers[0].mlp.gate)

    def forward(router, x, original=kind.forward):
        logits, scores, choices = original(router, x)
        return logits, change(scores), choices

    monkeypatch.setattr(kind, "forward", forward)
    with pytest.raises(InputError, match=rf"model\.kernels.*{reason}"):
        policy_of(model, kernels="exact")
    backend = policy_of(model).backend
    assert backend.packed and not backend.kernels.EXACT
