"""The exact kernels' way of adding an adapter gives the bits of peft's own code."""

import peft
import pytest
import torch

from tandem.model.lora import add_adapters
from tests.support import gradient_of, policy_of, random_trees, tiny_model


@pytest.mark.parametrize("options", [{"lora_alpha": 8}, {"lora_alpha": 7}, {"lora_alpha": 2, "lora_bias": True}])
def test_logprobs_and_gradients_are_those_of_the_unfused_layers(options, monkeypatch):
    def run():
        adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
        model = add_adapters(tiny_model(attention_bias=True, mlp_bias=True), adapters, 0)
        logprobs = policy_of(model, kernels="exact").logprobs(random_trees(0, [(9, [7, 3])]), 1.0)
        logprobs.sum().backward()
        return logprobs, gradient_of(model)

    fused = run()
    monkeypatch.setattr("tandem.model.exact.substitutes.adapter_forwards", lambda *_: {})
    monkeypatch.setattr("tandem.model.exact.substitutes._gated_mlp", lambda *_: None)
    assert fused[1].any() and all(map(torch.equal, fused, run()))
