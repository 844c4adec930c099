import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tandem.kernels import Draws, LogitTransform, cpu, stock

both = pytest.mark.parametrize("kernels", [cpu, stock], ids=["exact", "stock"])


def sweep(kernels, logits, count, temperature=1.0, top_p=1.0, top_k=0):
    """Sample one distribution at evenly spaced uniforms, so that shares are probabilities within 1 / count."""
    uniform = (torch.arange(count) + 0.5) / count
    draws = Draws(uniform, *(torch.full((count,), setting) for setting in (temperature, top_p, top_k)))
    return kernels.sample(logits.repeat(count, 1), LogitTransform(), draws)


@both
@given(
    st.integers(0, 2**16),
    st.integers(2, 600),
    st.sampled_from([0.5, 1.0, 1.7]),
    st.sampled_from([1.0, 0.9, 0.3, 1e-6]),
    st.sampled_from([0, 1, 5, 10_000]),
)
def test_tokens_follow_the_distribution_of_transformers(kernels, seed, size, temperature, top_p, top_k):
    logits = torch.randn(1, size, generator=torch.Generator().manual_seed(seed)) * 3
    tokens, logprobs, entropy = sweep(kernels, logits, 500, temperature, top_p, top_k)

    scores = logits.double() / temperature
    kept = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = TopPLogitsWarper(top_p)(None, kept).softmax(-1)[0]
    assert (tokens.bincount(minlength=size) / 500 - expected).abs().max() < 1.01 / 500
    assert expected[tokens].min() > 0
    assert (logprobs - scores.log_softmax(-1)[0, tokens]).abs().max() < 1e-5  # before top-p and top-k
    assert abs(entropy[0] - torch.special.entr(scores.softmax(-1)).sum()) < 1e-5


@both
def test_temperature_zero_takes_the_first_likeliest_token(kernels):
    logits = torch.tensor([[0.0, 2.0, 2.0, 1.0]])
    tokens, logprobs, _ = sweep(kernels, logits, 7, temperature=0.0)
    assert tokens.tolist() == [1] * 7
    assert abs(logprobs[0] - logits.log_softmax(-1)[0, 1]) < 1e-6


@both
def test_the_extreme_uniforms_never_choose_an_impossible_token(kernels):
    logits = torch.tensor([[-torch.inf, 1.0, 2.0, -torch.inf]]).repeat(2, 1)
    draws = Draws(torch.tensor([0.0, 1 - 2**-24]), torch.ones(2), torch.ones(2), torch.zeros(2, dtype=torch.int64))
    assert kernels.sample(logits, LogitTransform(), draws)[0].tolist() == [1, 2]


@both
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_broken_logits_give_a_log_probability_that_says_so(kernels, bad):
    _, logprobs, _ = sweep(kernels, torch.tensor([[0.0, bad, 1.0]]), 3)
    assert not logprobs.isfinite().any()
