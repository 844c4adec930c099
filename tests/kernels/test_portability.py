"""The kernels, compiled for another processor, give the same bits."""

import hashlib
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from tandem.kernels import Draws, KeySpans, LogitTransform, cpu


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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for AVX2")
def test_avx2_gives_the_same_bits_as_this_processor():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    output = subprocess.check_output([sys.executable, __file__], env=os.environ | target, text=True)
    assert output.strip() == digest()


if __name__ == "__main__":
    torch.set_num_threads(2)
    print(digest())
