"""Bursts that start before the last one is read give the samples of single steps, whatever happens in between."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tandem.config.generator import GeneratorConfig
from tandem.engine import burst
from tandem.engine.completion import Stops
from tandem.engine.decoder import BurstDecoder, Decoder, slots_for
from tandem.engine.engine import Engine
from tandem.types import Request, Sampling, Tokens
from tests.model.hybrids import HYBRIDS
from tests.support import policy_of, tiny_model

SAMPLINGS = st.builds(
    Sampling, st.integers(1, 90), st.sampled_from([0.3, 1.0]), repetition_penalty=st.sampled_from([1.0, 1.0, 5.0])
)
# Each is the engine step at which a request arrives, its prompt's length, its samples and their settings.
ARRIVALS = st.lists(
    st.tuples(st.integers(0, 25), st.sampled_from([1, 5, 60, 65]), st.integers(1, 3), SAMPLINGS), min_size=1, max_size=3
)


@pytest.fixture(scope="module", params=["attention", pytest.param("recurrent", marks=pytest.mark.slow)])
def policy(request):
    """The exact CPU kernels take a burst's inputs too, and are far quicker than the interpreter."""
    kind, options = HYBRIDS["qwen3.5"] if request.param == "recurrent" else ("llama", {"num_hidden_layers": 1})
    return policy_of(tiny_model(kind, **options), kernels="exact")


def samples_of(decoder, arrivals, pages):
    budget = (pages * 64 + 1) * decoder.row_bytes + 12 * decoder.state_bytes
    stops = Stops(frozenset({3}), None)
    engine = Engine(decoder.policy, stops, GeneratorConfig(cache_gb=budget / 2**30), decoder)
    seeds, finished, step = {}, {}, 0
    while engine.busy or len(finished) < len(arrivals):
        for seed, (due, length, samples, sampling) in enumerate(arrivals):
            if due == step:
                prompt = Tokens([4 + index % 40 for index in range(length)])
                seeds[engine.add(Request(prompt, samples, seed, sampling))] = seed
        finished |= {seeds[ticket]: list(map(vars, turns)) for ticket, turns in engine.step()}
        step += 1
        assert step < 1000
    return finished


@settings(max_examples=6)
@given(ARRIVALS, st.sampled_from([4, 100]))
@example([(0, 5, 3, Sampling(90, 0.3, repetition_penalty=5.0)), (9, 65, 2, Sampling(30))], 4)
def test_the_samples_are_those_of_single_steps(policy, arrivals, pages):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(burst, "OVERRUN", 2)
        patch.setattr(BurstDecoder, "_can_capture", False)
        assert samples_of(BurstDecoder(policy), arrivals, pages) == samples_of(Decoder(policy), arrivals, 100)


def test_a_burst_starts_before_the_last_is_read_and_few_steps_follow_the_last_stop(policy, monkeypatch):
    events = []
    start, read = burst.Slots.start, burst.Burst.read
    monkeypatch.setattr(BurstDecoder, "_can_capture", False)
    monkeypatch.setattr(burst.Slots, "start", lambda *a: events.append("start") or start(*a))
    monkeypatch.setattr(burst.Burst, "read", lambda *a: events.append("read") or read(*a))
    monkeypatch.setattr(Stops, "ends", lambda _, ids, __: len(ids) == 50)
    engine = Engine(policy, Stops(frozenset(), None), GeneratorConfig(), BurstDecoder(policy))
    engine.add(Request(Tokens([5, 6]), 2, 0, Sampling(200)))
    while engine.busy:
        engine.step()
    assert events == ["start", *["start", "read"] * (len(events) // 2)]
    assert 50 < engine.take_counts().passes <= 50 + 50 // 8 + 1


def test_a_graph_has_few_idle_slots_and_there_are_few_sizes():
    assert all(0 <= slots_for(samples) - samples < max(32, samples / 4) for samples in range(1, 5000))
    assert len(set(map(slots_for, range(1, 513)))) == 13
