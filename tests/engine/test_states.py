"""Recurrent states in the engine: slots and snapshots change the work that is done, and never a sample."""

import copy
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.engine import scheduler as scheduling
from tandem.engine.completion import Completion, Stops
from tandem.engine.states import FEWEST_STATES
from tandem.kernels.segments import ZERO_SLOT, Segments
from tandem.model.policy import Policy
from tandem.system.threads import threads
from tandem.types import Request, Sampling, Tokens
from tests.engine.test_engine import contents, watch_passes
from tests.engine.test_pages import SEQUENCES
from tests.model.hybrids import HYBRIDS
from tests.support import engine_of, generate, gradient_of, largest_gap, policy_of, random_ids, random_trees, tiny_model


def hybrid(name):
    return policy_of(tiny_model(HYBRIDS[name][0], **HYBRIDS[name][1]), kernels="exact")


@pytest.fixture(scope="module")
def policy():
    return hybrid("qwen3.5")


@settings(max_examples=100)
@given(
    st.lists(st.tuples(SEQUENCES, st.integers(1, 3), st.integers(1, 20), st.integers(0, 30)), min_size=1, max_size=5),
    st.integers(5, 12),
    st.integers(FEWEST_STATES, 9),
    st.integers(1, 200),
)
def test_every_token_continues_the_state_of_exactly_its_own_history(requests, pages, slots, prefill):
    """Here a state is the list of the tokens that went into it. Each first sample goes on for a second turn."""
    scheduler, stops = scheduling.Scheduler(6, recurrent=True), Stops(frozenset(), None)
    scheduler.pool.size, scheduler.states.pool.size = pages, slots
    states, completions = {ZERO_SLOT: []}, []

    def add(request):
        completions.extend(Completion(request, index) for index in range(request.samples))
        scheduler.add(completions[-request.samples :])

    def run_pass():
        packed, decoding = scheduler.schedule()
        seen = {}
        for level in Segments.of(packed.segments, torch.device("cpu")).levels if packed else ():
            segments = level.table.tolist()
            assert not any(one[2] == other[3] for one in segments for other in segments if one is not other)
            for start, stop, source, target in segments:
                seen[stop - 1] = states[target] = states[source] + packed.ids[start:stop]
        for output, completion in zip(packed.outputs, decoding, strict=True):
            assert seen[output] == completion.tokens
            completion.append(completion.index % 2, 0.0, 0.0, stops)
        scheduler.record(decoding)
        for done in decoding:
            if done.finish_reason and not done.index and not done.request.offset:
                add(Request(Tokens([*done.tokens, 1, 0]), 1, 0, Sampling(5), offset=len(done.ids) + 2))
        return bool(packed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduling, "PREFILL_TOKENS", prefill)
        for prompt, samples, new_tokens, delay in requests:
            add(Request(Tokens(prompt), samples, 0, Sampling(new_tokens)))
            for _ in range(delay):
                run_pass()
        while run_pass():
            pass
    assert all(completion.finish_reason for completion in completions)
    assert (scheduler.pool.available, scheduler.states.pool.available) == (pages, slots)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "lfm2", "shared keys"])
def test_a_small_cache_changes_the_schedule_but_not_the_samples(name, monkeypatch):
    policy = hybrid(name)
    requests = [Request(Tokens(random_ids(random.Random(seed), 50 + seed)), 3, seed, Sampling(90)) for seed in range(2)]
    expected = generate(engine_of(policy, stop_ids=()), requests)
    assert largest_gap(policy, expected, 1.0, 200) == 0
    decoder = engine_of(policy).decoder
    budget = 6 * 64 * decoder.row_bytes + 5 * decoder.state_bytes
    engine = engine_of(policy, stop_ids=(), cache_gb=budget / 2**30)
    seen = watch_passes(engine)
    monkeypatch.setattr(scheduling, "PREFILL_TOKENS", 23)
    with threads(3):
        assert contents(generate(engine, requests)) == contents(expected)
    assert engine.take_counts().preemptions and max(nbytes for nbytes, _ in seen) <= budget


def test_a_prompt_runs_once_and_a_later_turn_runs_only_its_new_tokens(policy):
    engine, prompt = engine_of(policy, stop_ids=(), max_batch_size=2), random_ids(random.Random(0), 70)

    def turn(ids, samples=1):
        before, finished = policy.tokens_processed, []
        engine.add(Request(Tokens(ids), samples, 0, Sampling(12), offset=len(ids) - len(prompt)))
        while not finished:
            finished = engine.step()
        return finished[0][1][0], policy.tokens_processed - before

    first, processed = turn(prompt, samples=5)
    assert processed == 69 + 5 * 12
    context = [*prompt, *first.ids, 8, 9]
    second, processed = turn(context)
    assert processed == 3 + 11
    assert turn([*context, 7, 7])[1] == 3 + 11  # as when a template rewrites the last reply
    engine.clear()
    again, processed = turn(context)
    assert vars(again) == vars(second) and processed == 84 + 11


def test_activation_checkpointing_keeps_the_gradients_bits(policy):
    trees, gradients = random_trees(0, [(20, [19, 1, 5]), (3, [4])]), []
    for checkpointing in (False, True):
        model = copy.deepcopy(policy.model)
        Policy(model, policy.backend, activation_checkpointing=checkpointing).logprobs(trees, 1.0).sum().backward()
        gradients.append(gradient_of(model))
    assert torch.equal(*gradients)
