import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tandem.kernels import Draws, LogitTransform, Penalties, cpu, stock
from tests.kernels.draws import check_never_drawn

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


@both
@given(
    st.integers(0, 2**16),
    st.integers(2, 300),
    st.sampled_from([0.0, 0.5, 1.7]),
    st.sampled_from([(1.0, 0), (0.8, 0), (0.9, 7)]),
    st.sampled_from([0.0, 0.05, 0.4, 1.0]),
    st.sampled_from([1.0, 1.8, 0.6]),
)
def test_min_p_and_penalties_change_the_tokens_as_in_transformers_and_no_log_probability(
    kernels, seed, size, temperature, filters, min_p, penalty
):
    logits, transform = (
        torch.randn(1, size, generator=torch.Generator().manual_seed(seed)) * 3,
        LogitTransform(0.8, 9.0),
    )
    seen = torch.cat([logits.topk(2).indices, torch.arange(0, size, 3)[None], logits.topk(1).indices], dim=1)
    without_logit = torch.tensor([[size + 5]])
    penalties = Penalties(torch.full((500,), penalty), torch.cat([seen, without_logit], dim=1).repeat(500, 1))
    settings = (torch.full((500,), setting) for setting in (temperature, *filters, min_p))
    draws = Draws((torch.arange(500) + 0.5) / 500, *settings, penalties=penalties)
    tokens, logprobs, entropy = kernels.sample(logits.repeat(500, 1), transform, draws)

    scores = RepetitionPenaltyLogitsProcessor(penalty)(seen, transform(logits.double())) / (temperature or 1e-9)
    for warper in (TopKLogitsWarper(filters[1] or size), TopPLogitsWarper(filters[0]), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    assert (tokens.bincount(minlength=size) / 500 - scores.softmax(-1)[0]).abs().max() < 1.01 / 500
    plain = (transform(logits.double()) / (temperature or 1)).log_softmax(-1)[0]
    assert (logprobs - plain[tokens]).abs().max() < 1e-5
    assert abs(entropy[0] - torch.special.entr(plain.exp()).sum()) < 1e-5


@both
@given(st.integers(0, 2**16), st.integers(3, 600), st.sampled_from([LogitTransform(), LogitTransform(0.5, 3.0)]))
def test_entropy_and_its_gradient(kernels, seed, size, transform):
    generator = torch.Generator().manual_seed(seed)
    logits, incoming = (torch.randn(4, columns, generator=generator) for columns in (size, 2))
    logits[0, 2], tokens = -1e4, torch.tensor([0, 1, 2, size - 1])
    ours, plain = logits.clone().requires_grad_(), logits.double().requires_grad_()
    scores = kernels.token_scores(ours * 2, tokens, transform, 0.7)
    distribution = torch.distributions.Categorical(logits=transform(plain * 2) / 0.7)
    expected = torch.stack([distribution.log_prob(tokens), distribution.entropy()], dim=1)
    torch.autograd.backward([scores, expected], [incoming, incoming.double()])
    assert (scores - expected).abs().max() < 1e-5 and (ours.grad - plain.grad).abs().max() < 1e-5
    assert torch.equal(scores[:, 0], kernels.token_logprobs(logits * 2, tokens, transform, 0.7))


@both
@pytest.mark.parametrize("temperature", [0.0, 50.0])
def test_the_token_for_images_is_never_drawn_but_keeps_its_share(kernels, temperature):
    check_never_drawn(kernels, temperature)
