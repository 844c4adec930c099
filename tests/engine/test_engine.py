import logging
import random
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.generator import GeneratorConfig
from tandem.engine import replay, scheduler
from tandem.errors import TandemError
from tandem.kernels import PAGE_SIZE
from tandem.kernels.cpu.tape import Tape
from tandem.model import fixed_inputs
from tandem.model.cache import Cache
from tandem.model.exact.rotary import RotaryTable
from tandem.model.packing import PackedBatch, pages_for
from tandem.system.threads import threads
from tandem.turns import tree_of
from tandem.types import Request, Sampling, Tokens
from tests.support import (
    engine_of,
    generate,
    largest_gap,
    padded_logprobs,
    policy_of,
    random_ids,
    tiny_model,
    tiny_tokenizer,
)

ROW_GB = 2 * 2 * 2 * 8 * 4 / 2**30  # layers x (key, value) x heads x size x bytes


@pytest.fixture(scope="module")
def policy():
    return policy_of(tiny_model())


def contents(groups):
    return [[vars(sample) for sample in group] for group in groups]


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_the_same_bits_at_every_batch_size_and_thread_count(model_type, temperature, monkeypatch):
    monkeypatch.setattr(replay, "WORTH_RECORDING", 0)
    policy, rng = policy_of(tiny_model(model_type, head_dim=16)), random.Random(0)
    sampling = Sampling(6, temperature, top_p=0.9)
    requests = [Request(Tokens(random_ids(rng, rng.randint(1, 12))), 1, seed, sampling) for seed in range(257)]
    engine = engine_of(policy, max_batch_size=257)
    expected = generate(engine, requests)
    for count in (1, 2, 3, 5):
        with threads(count):
            for size in (1, 2, 7, 17, 64, 257):
                assert contents(generate(engine, requests[-size:])) == contents(expected[-size:])
            assert largest_gap(policy, expected, temperature, 300 * count) == 0.0
    assert sum(map(len, expected)) == 257


@pytest.mark.parametrize("model_type", ["llama", "bloom"], ids=["packed", "unpacked"])
def test_a_repetition_penalty_chooses_the_tokens_of_transformers(model_type):
    model, prompts = tiny_model(model_type), [[5, 6, 7], [9], [8, 8, 30, 31, 4]]
    policy = policy_of(model)
    sampling = Sampling(20, temperature=0.0, repetition_penalty=9.0)
    requests = [Request(Tokens(prompt), 2, 0, sampling) for prompt in prompts] + [
        Request(Tokens([9]), 1, 0, Sampling(20, 0.0))
    ]
    found = generate(engine_of(policy, stop_ids=()), requests)
    assert found[1][0].ids != found[3][0].ids
    for request, samples in zip(requests, found, strict=True):
        prompt, penalty = torch.tensor([request.context.ids]), request.sampling.repetition_penalty
        options = {"max_new_tokens": 20, "repetition_penalty": penalty, "eos_token_id": 99}
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, -20:].tolist()
        assert samples[-1].ids == expected
        assert largest_gap(policy, [samples], 1.0, 100) <= (0 if policy.backend.packed else 1e-4)


def watch_passes(engine):
    """The size of the cache and the number of samples in each pass."""
    seen, run = [], engine.decoder.run

    def watched(packed, decoding, stops):
        passes = run(packed, decoding, stops)
        seen.append((engine.decoder.cache.nbytes, len(decoding)))
        return passes

    engine.decoder.run = watched
    return seen


def gb(pages):
    return (pages * PAGE_SIZE + 1) * ROW_GB


@given(
    st.lists(st.tuples(st.integers(1, 140), st.integers(1, 4), st.integers(1, 50)), min_size=1, max_size=4),
    st.integers(3, 8),  # one sample always fits
    st.integers(1, 9),
    st.integers(7, 150),
    st.integers(0, 9),
)
def test_budgets_and_arrivals_change_the_schedule_but_not_the_samples(
    policy, shapes, pages, batch_size, prefill, delay
):
    text = random_ids(random.Random(0), 140)  # the prompts begin alike, so they share pages and parts of pages
    requests = [Request(Tokens([*text[: size - 1], 9]), count, size, Sampling(new)) for size, count, new in shapes]
    engine = engine_of(policy, stop_ids=(7,), cache_gb=gb(pages), max_batch_size=batch_size)
    seen, tickets, finished = watch_passes(engine), [], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "PREFILL_TOKENS", prefill)
        for request in requests:
            tickets.append(engine.add(request))
            for _ in range(delay):
                finished.update(engine.step())
        while engine.busy:
            finished.update(engine.step())
    found = [finished[ticket] for ticket in tickets]
    assert contents(found) == contents(generate(engine_of(policy, stop_ids=(7,)), requests))
    assert largest_gap(policy, found, 1.0, 999) == 0.0
    assert seen and all(nbytes <= gb(pages) * 2**30 and decoding <= batch_size for nbytes, decoding in seen)


@pytest.mark.parametrize("kernels", ["exact", "stock"])
def test_a_preempted_sample_is_computed_again_and_ends_as_transformers_would(kernels):
    policy = policy_of(tiny_model("mistral", sliding_window=70), kernels=kernels)
    requests = [Request(Tokens(random_ids(random.Random(seed), 50 + seed)), 2, seed, Sampling(90)) for seed in range(2)]
    engine = engine_of(policy, stop_ids=(), cache_gb=gb(5))
    found = generate(engine, requests)
    assert engine.take_counts().preemptions >= 2
    expected = torch.cat(padded_logprobs(policy.model, map(tree_of, found), 1.0))
    assert (torch.tensor([turn.logprobs for turns in found for turn in turns]).flatten() - expected).abs().max() < 1e-4


def test_a_batch_whose_tokens_fit_takes_at_most_the_passes_of_its_longest_sample_whatever_the_limit(policy):
    requests = [Request(Tokens(random_ids(random.Random(seed), 40)), 8, seed, Sampling(980)) for seed in range(4)]
    expected = generate(engine_of(policy), requests)
    lengths = [len(sample.ids) for group in expected for sample in group]
    engine = engine_of(policy, cache_gb=gb(sum(pages_for(39 + length) for length in lengths)))
    assert contents(generate(engine, requests)) == contents(expected)
    counts = engine.take_counts()
    assert counts.passes <= max(lengths) and counts.preemptions == 0
    assert sum(pages_for(39 + length) for length in lengths) < 32 * pages_for(980) / 4


def test_a_prompt_runs_once_and_a_finished_sample_gives_up_its_place_at_once(policy):
    engine = engine_of(policy, stop_ids=range(2, 9), max_batch_size=4)
    seen, before = watch_passes(engine), policy.tokens_processed
    (group,) = generate(engine, [Request(Tokens(list(range(10, 50)) * 2), 16, 0, Sampling(30))])
    assert len({len(sample.ids) for sample in group}) > 4
    assert policy.tokens_processed - before == 79 + sum(len(sample.ids) for sample in group)
    batch_sizes = [decoding for _, decoding in seen]
    assert batch_sizes == sorted(batch_sizes, reverse=True) and batch_sizes[0] == 4  # full until nobody waits


def test_a_later_turn_runs_only_its_new_tokens_until_the_engine_is_cleared(policy):
    engine, prompt = engine_of(policy, stop_ids=()), random_ids(random.Random(0), 50)

    def turn(ids):
        before, finished = policy.tokens_processed, []
        engine.add(Request(Tokens(ids), 1, 0, Sampling(30), offset=len(ids) - len(prompt)))
        while not finished:
            finished = engine.step()
        return finished[0][1][0], policy.tokens_processed - before

    first, _ = turn(prompt)
    second, processed = turn([*prompt, *first.ids, 8, 9])
    assert processed == 3 + 29
    engine.clear()
    again, processed = turn([*prompt, *first.ids, 8, 9])
    assert vars(again) == vars(second) and processed == 82 + 29


def test_a_sample_can_be_asked_for_alone_and_in_parts(policy):
    (whole,) = generate(engine_of(policy, stop_ids=()), [Request(Tokens([5, 6]), 3, 7, Sampling(12))])
    rest = Request(Tokens([5, 6, *whole[2].ids[:5]]), 1, 7, Sampling(7), first_sample=2, offset=5)
    ((part,),) = generate(engine_of(policy, stop_ids=()), [rest])
    assert (part.ids, part.logprobs) == (whole[2].ids[5:], whole[2].logprobs[5:])


def test_a_cancelled_request_frees_its_pages_and_its_place(policy):
    engine = engine_of(policy, stop_ids=(), max_batch_size=2)
    endless, kept = (
        engine.add(Request(Tokens([5]), 4, 0, Sampling(900))),
        engine.add(Request(Tokens([6]), 2, 0, Sampling(3))),
    )
    engine.step()
    engine.cancel(endless)
    assert [ticket for _ in range(3) for ticket, _ in engine.step()] == [kept] and not engine.busy
    engine.step()
    assert engine.scheduler.pool.available == engine.scheduler.pool.size


def gap_is_zero(engine, requests):
    return largest_gap(engine.policy, generate(engine, requests), 1.0, 500) == 0.0


def test_replayed_steps_go_on_past_the_lengths_at_which_they_were_recorded(monkeypatch):
    monkeypatch.setattr(fixed_inputs, "SHORTEST_BUCKET", 4)
    monkeypatch.setattr(RotaryTable, "BLOCK", 4)
    policy = policy_of(tiny_model(max_position_embeddings=100))
    assert gap_is_zero(
        engine_of(policy, stop_ids=()),
        [Request(Tokens([5, 6]), 9, 0, Sampling(20)), Request(Tokens([7]), 2, 1, Sampling(100))],
    )


def test_a_model_that_looks_at_its_values_is_not_replayed(caplog):
    model = tiny_model()
    policy = policy_of(model)
    model.model.norm.register_forward_hook(lambda _, __, y: y * torch.tensor(y.tolist()).sign())
    engine = engine_of(policy, stop_ids=())
    assert gap_is_zero(engine, [Request(Tokens([5, 6]), 3, 0, Sampling(20))])
    assert gap_is_zero(engine, [Request(Tokens([7]), 3, 1, Sampling(20))])
    assert caplog.text.count("cannot be replayed") == 1


def test_a_growing_batch_keeps_the_memory_of_its_largest_size_only(policy, monkeypatch):
    replays, cache, tapes = replay.Replays(policy), Cache(policy.backend.kernels, PAGE_SIZE + 1), weakref.WeakSet()
    monkeypatch.setattr(replay, "Tape", lambda *inputs: tapes.add(tape := Tape(*inputs)) or tape)
    for count in (replay.SLOTS * size for size in (1, 1, 2, 2, 3, 3, 1, 1)):
        packed = PackedBatch(pages=[0])
        for row in range(count):
            packed.extend([5], own_start=row)
        replays.decode(packed, cache, steps_left=50)
    assert sorted(len(tape.result) for tape in tapes) == [replay.SLOTS, 3 * replay.SLOTS]


def test_randomness_is_keyed_by_seed_and_sample(policy):
    def draw(seed, count):
        (group,) = generate(engine_of(policy, stop_ids=()), [Request(Tokens([5, 6]), count, seed, Sampling(12))])
        return [tuple(sample.ids) for sample in group]

    assert draw(1, 8)[:3] == draw(1, 3)
    assert len({*draw(1, 8), *draw(2, 8)}) == 16


def test_tokens_are_drawn_with_the_models_probabilities(policy):
    (group,) = generate(engine_of(policy), [Request(Tokens([5, 6]), 5000, 0, Sampling(1, temperature=0.5))])
    expected = (policy.model(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).softmax(-1)
    shares = torch.tensor([sample.ids[0] for sample in group]).bincount(minlength=len(expected)) / 5000
    assert ((shares - expected).abs() < 4 * (expected / 5000).sqrt() + 1e-3).all()


def test_greedy_decoding_matches_transformers(policy):
    ((sample,),) = generate(engine_of(policy), [Request(Tokens([5, 6, 7]), 1, 0, Sampling(20, temperature=0.0))])
    assert (
        sample.ids
        == policy.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=20, do_sample=False)[0, 3:].tolist()
    )


@pytest.mark.parametrize("kernels", ["exact", "stock"])
def test_a_top_p_that_float32_cannot_hold_keeps_the_likeliest_token(kernels):
    requests = [Request(Tokens([5, 6, 7]), 1, 0, each) for each in (Sampling(9, top_p=1e-50), Sampling(9, 0.0))]
    (tiny,), (greedy,) = generate(engine_of(policy_of(tiny_model(), kernels=kernels)), requests)
    assert tiny.ids == greedy.ids


def test_stop_tokens_and_stop_texts_end_a_sample_and_stay_in_it(policy):
    def one(stop_ids=(), stop=()):
        return generate(engine_of(policy, stop_ids), [Request(Tokens([5, 6]), 1, 3, Sampling(30, stop=stop))])[0][0]

    free = one()
    assert (len(free.ids), free.finish_reason) == (30, "length")
    by_token = one(stop_ids=(999, free.ids[9]))
    assert (by_token.ids, by_token.finish_reason) == (free.ids[: free.ids.index(free.ids[9]) + 1], "stop")
    for end in (14, 30):  # a text of several tokens; one that ends at the limit is still a stop
        by_text = one(stop=("never", tiny_tokenizer().decode(free.ids[end - 4 : end])))
        assert (by_text.ids, by_text.finish_reason) == (free.ids[:end], "stop")


def test_a_sample_larger_than_the_budget_runs_alone_with_one_warning(policy, caplog):
    request, engine = Request(Tokens([5] * 20), 3, 0, Sampling(150)), engine_of(policy, cache_gb=5 * ROW_GB)
    with caplog.at_level(logging.WARNING):
        results = [contents(generate(engine, [request])) for _ in range(2)]
    assert results == [contents(generate(engine_of(policy), [request]))] * 2
    assert caplog.text.count("One sample needs") == 1


def test_broken_weights_stop_the_run():
    policy = policy_of(tiny_model())
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(TandemError, match="not finite"):
        generate(engine_of(policy), [Request(Tokens([5]), 1, 0, Sampling(2))])


def test_bfloat16_rounds_each_matrix_once_and_follows_the_float32_weights():
    policy = policy_of(tiny_model(), dtype="bfloat16", kernels="stock")
    request, seen = Request(Tokens([5, 6]), 2, 0, Sampling(6)), []
    engine, layer = engine_of(policy, stop_ids=()), policy.model.model.layers[0].mlp.down_proj
    master, before = layer.weight, contents(generate(engine, [request]))
    with layer.register_forward_hook(lambda *_: seen.append(layer.weight)):
        assert contents(generate(engine, [request])) == before
    assert len(seen) == 6 and all(weight is seen[0] for weight in seen) and seen[0].dtype == torch.bfloat16
    assert layer.weight is master and master.dtype == torch.float32

    master.data.neg_()
    (group,) = generate(engine, [request])
    assert contents([group]) != before
    assert largest_gap(policy, [group], 1.0, 100) <= 0.05


def test_on_a_gpu_the_cache_takes_most_of_what_is_free_beside_the_rounded_weights(monkeypatch):
    policy = policy_of(tiny_model(), dtype="bfloat16", kernels="stock")
    rounded = 2 * sum(layer.weight.numel() for layer in policy.model.modules() if isinstance(layer, torch.nn.Linear))
    decoder = engine_of(policy).decoder

    def pages(config):
        return decoder.pages_in(decoder.budget(config))

    assert decoder.row_bytes == 128 and pages(GeneratorConfig()) == 2 * 2**30 // 128 // PAGE_SIZE - 1
    monkeypatch.setattr(policy, "device", torch.device("cuda"))
    for name, value in {
        "mem_get_info": (rounded + 100_000, 10**9),
        "memory_reserved": 90_000,
        "memory_allocated": 30_000,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert pages(GeneratorConfig()) == 1000 // PAGE_SIZE
    assert pages(GeneratorConfig(cache_gb=2**-15)) == 3
