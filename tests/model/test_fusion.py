"""Which operations are fused for a GPU, and that a model's own code still decides what is computed.

The kernels here are PyTorch's, behind the interface of the fused ones, so that many architectures take little time.
"""

import copy
from collections import Counter

import peft
import pytest
import torch

from tandem.config.generator import GeneratorConfig
from tandem.engine.completion import Stops
from tandem.engine.decoder import Decoder
from tandem.engine.engine import Engine
from tandem.kernels import LogitTransform, stock
from tandem.model import lora
from tandem.model.loading import prepare
from tandem.model.policy import Backend, Policy
from tandem.turns import tree_of
from tandem.types import Request, Sampling, Tokens
from tests.model.hybrids import HYBRIDS
from tests.model.test_architectures import EXACT
from tests.support import generate, gradient_of, padded_logprobs, random_trees, relative_error, tiny_model

SHAPES = [(13, [4, 1, 6]), (1, [3])]
OTHERS = {
    "scales its rotated queries": ("ministral3", {"head_dim": 8}),
    "rotates in some layers": ("smollm3", {"no_rope_layers": [1, 0]}),
}
NOT_ROTATED_BY_THE_KERNEL = {"gpt2", "gpt_neox", "cohere", "norms last", "phi", "scales its rotated queries"}


class Fusing:
    EXACT = True

    def __init__(self):
        self.calls = Counter()

    def __getattr__(self, name):
        return getattr(stock, name)

    def linears(self, x, weights, biases):
        self.calls[f"{len(weights)} layers"] += 1
        return [stock.linear(x, *layer) for layer in zip(weights, biases, strict=True)]

    def linear(self, x, weight, bias):
        self.calls["1 layer"] += bool(x.numel())
        return stock.linear(x, weight, bias)

    def gated(self, gate, up, kind):
        return stock.activate(gate, kind) * up

    def attention_inputs(self, query, key, value, cos, sin, cache):
        self.calls["rotations"] += 1
        self.calls["fused norms"] += sum(heads.weight is not None for heads in (query, key))
        query, key = (
            stock.rotate(x if weight is None else stock.norm(x, weight, None, eps, False), cos, sin)
            for x, weight, eps in (query, key)
        )
        if cache is None:
            return query, key, value
        return query, cache.keys.index_copy_(1, cache.rows, key), cache.values.index_copy_(1, cache.rows, value)


def calls_if_it_matches_transformers(model):
    """The fused calls of one training pass, after its results, its gradient and decoding have been compared."""
    plain = copy.deepcopy(model)
    kernels = Fusing()
    config = model.config
    scale = getattr(config, "logit_scale", None) or 1 / getattr(config, "logits_scaling", 1)
    transform = LogitTransform(scale, getattr(config, "final_logit_softcapping", None) or 0.0)
    policy = Policy(prepare(model), Backend(kernels, True, transform))

    groups = random_trees(0, SHAPES)
    found = policy.logprobs(groups, 1.0)
    calls = +kernels.calls
    expected = torch.cat(padded_logprobs(plain, groups, 1.0))
    torch.autograd.backward([found.sum(), expected.sum()])
    assert (found - expected).abs().max() < 1e-4
    assert relative_error(gradient_of(model), gradient_of(plain)) < 1e-5

    engine = Engine(policy, Stops(frozenset(), None), GeneratorConfig(), Decoder(policy))
    (samples,) = generate(engine, [Request(Tokens([5, 6, 7]), 2, 0, Sampling(3))])
    expected = torch.cat(padded_logprobs(plain, [tree_of(samples)], 1.0))
    assert (torch.tensor([sample.logprobs for sample in samples]).flatten() - expected).abs().max() < 1e-4
    return calls


@pytest.mark.parametrize("name", EXACT | OTHERS)
def test_each_architecture_is_fused_as_far_as_its_code_allows(name):
    model_type, options = (EXACT | OTHERS)[name]
    model = tiny_model(model_type, **options)
    calls = calls_if_it_matches_transformers(model)
    if name in HYBRIDS:  # few of their layers have the usual attention
        return
    rotations = 0 if name in NOT_ROTATED_BY_THE_KERNEL else 1 if name == "rotates in some layers" else 2
    assert calls["rotations"] == rotations
    assert calls["fused norms"] == (4 if name in ("qwen3", "qwen3_moe", "gemma3") else 0)
    assert calls["3 layers"] == (0 if name in ("gpt2", "gpt_neox", "phi3") else 2)
    assert calls["2 layers"] == sum(hasattr(module, "gate_proj") for module in model.modules())


def double_in_place(_, __, output):
    if len(output.shape) == 4:  # not in the probe that recognises the norm
        output.mul_(2)


def reverse(_, __, output):
    return torch.cat([output.flip(-1)]) if len(output.shape) == 4 else output


@pytest.mark.parametrize(
    ("layer", "before", "after", "expected"),
    [
        ("q_norm", None, double_in_place, {"rotations": 1}),
        ("k_norm", None, reverse, {"rotations": 2, "fused norms": 3}),
        ("k_proj", lambda _, inputs: inputs[0] * 2, None, {"3 layers": 1, "2 layers": 3}),
    ],
    ids=["changed in place", "replaced", "another input"],
)
def test_a_hook_between_fused_operations_has_its_effect(layer, before, after, expected):
    model = tiny_model("qwen3", head_dim=8)
    module = getattr(model.model.layers[0].self_attn, layer)
    module.register_forward_pre_hook(before) if before else module.register_forward_hook(after)
    assert expected.items() <= calls_if_it_matches_transformers(model).items()


def test_a_layer_that_is_given_another_input_than_its_siblings_is_computed_from_that():
    class SeparateInputs(torch.nn.Module):
        def __init__(self, mlp):
            super().__init__()
            self.gate_proj = mlp.gate_proj
            self.up_proj = mlp.up_proj
            self.down_proj = mlp.down_proj

        def forward(self, x):
            return self.down_proj(self.gate_proj(x) * self.up_proj(x.flip(-1)) + self.gate_proj(x))

    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp = SeparateInputs(model.model.layers[0].mlp)
    assert calls_if_it_matches_transformers(model)["2 layers"] == 1


@pytest.mark.parametrize("alpha", [4, 3])
def test_adapters_join_the_layers_that_they_adapt(alpha):
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules="all-linear", init_lora_weights=False)
    model = lora.add_adapters(tiny_model(num_hidden_layers=1), config, 0)
    calls = calls_if_it_matches_transformers(model)
    assert calls == {"6 layers": 1, "4 layers": 1, "2 layers": 2, "1 layer": 7 + 1, "rotations": 1}

    groups = random_trees(0, SHAPES)
    backend = Backend(Fusing(), True, LogitTransform())
    with torch.no_grad():
        found = [Policy(model, backend, adapters=False).logprobs(groups, 1.0)]
        with model.disable_adapter():
            found.append(Policy(model, backend).logprobs(groups, 1.0))
            expected = torch.cat(padded_logprobs(model, groups, 1.0))
    assert all((each - expected).abs().max() < 1e-4 for each in found)
