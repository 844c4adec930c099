"""A check of the sampler that the CPU's and the GPU's kernels share."""

import torch

from tandem.kernels import Draws, LogitTransform


def check_never_drawn(kernels, temperature):
    logits, transform, ones = torch.tensor([[0.0, 9.0, 2.0, 1.0]]), LogitTransform(2.0, 5.0, 1), torch.ones(12)
    draws = Draws(torch.arange(12) / 12, ones * temperature, ones, torch.zeros(12, dtype=torch.int64))
    tokens, logprobs, _ = kernels.sample(logits.repeat(12, 1), transform, draws)
    assert set(tokens.tolist()) == ({0, 2, 3} if temperature else {2})
    assert (logprobs - (transform(logits) / (temperature or 1)).log_softmax(-1)[0, tokens]).abs().max() < 1e-5
