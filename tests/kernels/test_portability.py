"""The kernels give the same bits on every processor."""

import hashlib

import numpy as np
import torch

from tandem.kernels import Draws, KeySpans, LogitTransform, cpu

# From the first release, on an AMD EPYC with AVX2. A change to it changes the weights that every run ends with.
AVX2_DIGEST = "0d8ba5cd27ccf26c50e2edc08668293b37049d30ab2bb4313153808cb4c62a68"


def digest():
    """Of every kernel's output and gradient. The inputs involve no arithmetic that could differ."""
    rng = np.random.default_rng(0)

    def leaf(*shape):
        return torch.from_numpy(rng.integers(-(2**20), 2**20, shape).astype(np.float32) / 2**20).requires_grad_()

    x, scale, weight, down, head = leaves = leaf(301, 300), leaf(300), leaf(96, 300), leaf(50, 40), leaf(700, 50)
    hidden = cpu.linear(cpu.norm(x, scale, scale, 1e-5, True), weight, None).view(301, 4, 24).transpose(0, 1)
    spans = KeySpans(torch.tensor([[0, 0, 0, row + 1] for row in range(301)])).within(100)
    mixed = cpu.attention(hidden[:2], hidden[2:3], hidden[3:], spans, 0.1, 5.0).flatten(1)
    logits = cpu.linear(cpu.gated_linear(mixed[:, :40], mixed[:, 8:], "silu", down, None), head, None)
    draws = Draws(torch.arange(301) / 512, torch.tensor(8.0), torch.tensor(0.9), torch.tensor(50))
    tokens, _, entropy = cpu.sample(logits.detach().clone(), LogitTransform(), draws)
    logprobs = cpu.token_logprobs(logits, tokens, LogitTransform(), 8.0)
    logprobs.backward(torch.ones(301))
    cpu.adamw([{"params": list(leaves)}], lr=0.1).step()
    results = [tokens, entropy, logprobs, *leaves, *(leaf.grad for leaf in leaves)]
    assert all(result.isfinite().all() and result.any() for result in results)
    return hashlib.sha256(b"".join(result.detach().numpy().tobytes() for result in results)).hexdigest()


def test_this_processor_gives_the_recorded_bits():
    assert digest() == AVX2_DIGEST
