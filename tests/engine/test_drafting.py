import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.engine import scheduler
from tandem.engine.decoder import Decoder
from tandem.engine.drafting import LONGEST_DRAFT, draft
from tandem.engine.engine import Engine
from tandem.types import EngineCounts, Request, Sampling, Tokens
from tests.engine.test_engine import contents
from tests.support import engine_of, generate, policy_of, random_ids, tiny_model


@pytest.fixture(scope="module")
def policy():
    return policy_of(tiny_model("mistral", sliding_window=70))


def without_drafts(engine):
    return Engine(engine.policy, engine.stops, engine.config, Decoder(engine.policy))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 1], [2, 3, 4]),
        ([7, 1, 5, 8, 1, 6, 7, 1], [5, 8, 1]),  # the longest match, not the latest
        ([1, 5, 1, 6, 2, 1], [6, 2, 1]),  # the latest of equally long ones
        ([9, 9], [9, 9, 9]),
        ([0xD800, 250_000, 0xD800], [250_000, 0xD800, 250_000]),
    ],
)
def test_a_draft_goes_on_as_the_text_did_before(tokens, expected):
    assert draft(tokens, 3) == expected


@given(
    st.lists(st.tuples(st.integers(1, 130), st.integers(1, 5), st.integers(1, 70)), min_size=1, max_size=3),
    st.sampled_from([0.0, 0.1, 1.0]),
    st.sampled_from([{}, {"top_k": 2}, {"repetition_penalty": 1.2, "top_k": 2}, {"repetition_penalty": 0.7}]),
)
def test_drafts_change_no_bit(policy, shapes, temperature, options):
    text = random_ids(random.Random(0), 130)
    requests = [
        Request(Tokens(text[:size]), count, size, Sampling(new, temperature, **options)) for size, count, new in shapes
    ]
    engine = engine_of(policy, stop_ids=(7,))
    assert contents(generate(engine, requests)) == contents(generate(without_drafts(engine), requests))


@pytest.mark.parametrize("right", [0, 1, 3, LONGEST_DRAFT])
def test_each_right_guess_saves_a_pass(policy, right, monkeypatch):
    engine, request = (
        engine_of(policy, stop_ids=()),
        Request(Tokens([5, 6]), 1, 0, Sampling(57, repetition_penalty=1.5)),
    )
    expected = generate(without_drafts(engine), [request])
    text = request.context.ids + expected[0][0].ids

    def oracle(tokens, length):
        truth = text[len(tokens) :][: min(length, LONGEST_DRAFT)]
        return [token ^ (index == right) for index, token in enumerate(truth)]

    monkeypatch.setattr(scheduler, "draft", oracle)
    assert contents(generate(engine, [request])) == contents(expected)
    assert engine.take_counts() == EngineCounts(passes=1 + 56 // (right + 1), preemptions=0)


def test_a_sample_that_repeats_itself_takes_few_passes(policy):
    engine = engine_of(policy, stop_ids=())
    generate(engine, [Request(Tokens([5, 6]), 1, 0, Sampling(200, temperature=0.0, repetition_penalty=0.1))])
    assert engine.take_counts().passes < 100
