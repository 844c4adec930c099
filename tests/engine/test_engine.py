import logging
import random
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.generator import GeneratorConfig
from tandem.engine import decoder, replay, scheduler
from tandem.errors import TandemError
from tandem.kernels.cpu.tape import Tape
from tandem.model.attention import KVCache
from tandem.model.exact.rotary import RotaryTable
from tandem.model.packing import Layout
from tandem.system.threads import threads
from tandem.types import Group, Prompt, Request, Sampling
from tests.support import generator_of, policy_of, random_ids, tiny_model, tiny_tokenizer

ROW_GB = 2 * 2 * 2 * 8 * 4 / 2**30  # layers x (key, value) x heads x size x bytes


@pytest.fixture(scope="module")
def policy():
    return policy_of(tiny_model())


def contents(groups):
    return [[(sample.ids, sample.logprobs, sample.finish_reason) for sample in group] for group in groups]


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_the_same_bits_at_every_batch_size_and_thread_count(model_type, temperature, monkeypatch):
    monkeypatch.setattr(replay, "WORTH_RECORDING", 0)
    policy, rng = policy_of(tiny_model(model_type, head_dim=16)), random.Random(0)
    sampling = Sampling(6, temperature, top_p=0.9)
    requests = [Request(random_ids(rng, rng.randint(1, 12)), 1, seed, sampling) for seed in range(257)]
    generator = generator_of(policy, max_batch_size=257)
    expected = generator.generate(requests)
    groups = [Group(Prompt(request.prompt_ids, ""), group) for request, group in zip(requests, expected, strict=True)]
    for count in (1, 2, 3, 5):
        with threads(count):
            for size in (1, 2, 7, 17, 64, 257):
                assert contents(generator.generate(requests[-size:])) == contents(expected[-size:])
            trainer = policy.sample_logprobs(groups, temperature, budget=300 * count)
        assert all(logprobs == sample.logprobs for sample, logprobs in trainer.items()) and len(trainer) == 257


def watch_steps(patch):
    """The size of the cache and the number of samples in each step."""
    seen, step = [], decoder.ReplayDecoder.step

    def watched(self, layout, decoding):
        step(self, layout, decoding)
        seen.append((self.cache.nbytes, len(decoding)))

    patch.setattr(decoder.ReplayDecoder, "step", watched)
    return seen


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 5), st.integers(1, 12)), min_size=1, max_size=5),
    st.integers(42, 150),  # one sample and the spare row always fit
    st.integers(1, 9),
    st.integers(1, 40),
)
def test_budgets_change_the_schedule_but_not_the_samples(policy, shapes, rows, batch_size, prefill):
    rng = random.Random(0)
    requests = [Request(random_ids(rng, size), count, size, Sampling(new)) for size, count, new in shapes]
    alone = [generator_of(policy, stop_ids=(2, 7, 20)).generate([request])[0] for request in requests]

    generator = generator_of(policy, stop_ids=(2, 7, 20), cache_gb=rows * ROW_GB, max_batch_size=batch_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "PREFILL_TOKENS", prefill)
        seen = watch_steps(patch)
        assert contents(generator.generate(requests)) == contents(alone)
    assert seen and all(nbytes <= rows * ROW_GB * 2**30 and decoding <= batch_size for nbytes, decoding in seen)


def test_a_prompt_runs_once_and_a_finished_sample_gives_up_its_place_at_once(policy, monkeypatch):
    generator = generator_of(policy, stop_ids=range(2, 9), max_batch_size=4)
    generator.generate([Request([5], 1, 0, Sampling(1))])
    seen, before = watch_steps(monkeypatch), policy.tokens_processed
    (group,) = generator.generate([Request(list(range(10, 50)), 16, 0, Sampling(30))])
    assert len({len(sample.ids) for sample in group}) > 4
    assert policy.tokens_processed - before == 39 + sum(len(sample.ids) for sample in group)
    batch_sizes = [decoding for _, decoding in seen]
    assert batch_sizes == sorted(batch_sizes, reverse=True) and batch_sizes[0] == 4  # full until nobody waits


def gap_is_zero(policy, requests, **settings):
    generated = generator_of(policy, **settings).generate(requests)
    groups = [Group(Prompt(request.prompt_ids, ""), group) for request, group in zip(requests, generated, strict=True)]
    return all(logprobs == sample.logprobs for sample, logprobs in policy.sample_logprobs(groups, 1.0, 500).items())


def test_replayed_steps_go_on_past_the_lengths_at_which_they_were_recorded(monkeypatch):
    monkeypatch.setattr(replay, "SHORTEST_REACH", 4)
    monkeypatch.setattr(RotaryTable, "BLOCK", 4)
    policy = policy_of(tiny_model(max_position_embeddings=100))
    assert gap_is_zero(policy, [Request([5, 6], 9, 0, Sampling(20)), Request([7], 2, 1, Sampling(100))], stop_ids=())


def test_a_model_that_looks_at_its_values_is_not_replayed(caplog):
    model = tiny_model()
    policy = policy_of(model)
    model.model.norm.register_forward_hook(lambda _, __, y: y * torch.tensor(y.tolist()).sign())
    assert gap_is_zero(policy, [Request([5, 6], 3, 0, Sampling(20))], stop_ids=())
    assert gap_is_zero(policy, [Request([7], 3, 1, Sampling(20))], stop_ids=())
    assert caplog.text.count("cannot be replayed") == 1


def test_a_growing_batch_keeps_the_memory_of_its_largest_size_only(policy, monkeypatch):
    replays, tapes = replay.Replays(policy, KVCache(100)), weakref.WeakSet()
    monkeypatch.setattr(replay, "Tape", lambda *inputs: tapes.add(tape := Tape(*inputs)) or tape)
    for count in (8, 8, 16, 16, 24, 24, 8, 8):
        layout = Layout()
        for row in range(count):
            layout.extend([5], own_start=row)
        replays.decode(layout, steps_left=50)
    assert sorted(len(tape.result) for tape in tapes) == [8, 24]


def test_randomness_is_keyed_by_seed_and_sample(policy):
    def draw(seed, count):
        (group,) = generator_of(policy, stop_ids=()).generate([Request([5, 6], count, seed, Sampling(12))])
        return [tuple(sample.ids) for sample in group]

    assert draw(1, 8)[:3] == draw(1, 3)
    assert len({*draw(1, 8), *draw(2, 8)}) == 16


def test_tokens_are_drawn_with_the_models_probabilities(policy):
    (group,) = generator_of(policy).generate([Request([5, 6], 5000, 0, Sampling(1, temperature=0.5))])
    expected = (policy.model(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).softmax(-1)
    shares = torch.tensor([sample.ids[0] for sample in group]).bincount(minlength=len(expected)) / 5000
    assert ((shares - expected).abs() < 4 * (expected / 5000).sqrt() + 1e-3).all()


def test_greedy_decoding_matches_transformers(policy):
    ((sample,),) = generator_of(policy).generate([Request([5, 6, 7], 1, 0, Sampling(20, temperature=0.0))])
    assert (
        sample.ids
        == policy.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=20, do_sample=False)[0, 3:].tolist()
    )


def test_stop_tokens_and_stop_texts_end_a_sample_and_stay_in_it(policy):
    def generate(stop_ids=(), stop=()):
        return generator_of(policy, stop_ids).generate([Request([5, 6], 1, 3, Sampling(30, stop=stop))])[0][0]

    free = generate()
    assert (len(free.ids), free.finish_reason) == (30, "length")
    by_token = generate(stop_ids=(999, free.ids[9]))
    assert (by_token.ids, by_token.finish_reason) == (free.ids[: free.ids.index(free.ids[9]) + 1], "stop")
    for end in (14, 30):  # a text of several tokens; one that ends at the limit is still a stop
        by_text = generate(stop=("never", tiny_tokenizer().decode(free.ids[end - 4 : end])))
        assert (by_text.ids, by_text.finish_reason) == (free.ids[:end], "stop")


def test_a_sample_larger_than_the_budget_runs_alone_with_one_warning(policy, caplog):
    request, generator = Request([5] * 20, 3, 0, Sampling(8)), generator_of(policy, cache_gb=5 * ROW_GB)
    with caplog.at_level(logging.WARNING):
        results = [contents(generator.generate([request])) for _ in range(2)]
    assert results == [contents(generator_of(policy).generate([request]))] * 2
    assert caplog.text.count("One sample needs") == 1


def test_broken_weights_stop_the_run():
    policy = policy_of(tiny_model())
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(TandemError, match="not finite"):
        generator_of(policy).generate([Request([5], 1, 0, Sampling(2))])


def test_bfloat16_rounds_each_matrix_once_and_follows_the_float32_weights():
    policy, request, seen = policy_of(tiny_model(), dtype="bfloat16"), Request([5, 6], 2, 0, Sampling(6)), []
    generator, layer = generator_of(policy, stop_ids=()), policy.model.model.layers[0].mlp.down_proj
    master, before = layer.weight, contents(generator.generate([request]))
    with layer.register_forward_hook(lambda *_: seen.append(layer.weight)):
        assert contents(generator.generate([request])) == before
    assert len(seen) == 6 and all(weight is seen[0] for weight in seen) and seen[0].dtype == torch.bfloat16
    assert layer.weight is master and master.dtype == torch.float32

    master.data.neg_()
    (group,) = generator.generate([request])
    trainer = policy.sample_logprobs([Group(Prompt([5, 6], ""), group)], 1.0, 100)
    assert contents([group]) != before
    assert all(sample.logprobs == pytest.approx(trainer[sample], abs=0.05) for sample in group)


def test_on_a_gpu_the_cache_takes_most_of_what_is_free_beside_the_rounded_weights(monkeypatch):
    policy = policy_of(tiny_model(), dtype="bfloat16")
    rounded = 2 * sum(layer.weight.numel() for layer in policy.model.modules() if isinstance(layer, torch.nn.Linear))
    assert (
        decoder.cache_budget(policy, GeneratorConfig()) + 1
        == 2 * 2**30 // 128
        == 2 * 2**30 // decoder.row_bytes(policy)
    )
    monkeypatch.setattr(policy, "device", torch.device("cuda"))
    for name, value in {
        "mem_get_info": (rounded + 100_000, 10**9),
        "memory_reserved": 90_000,
        "memory_allocated": 30_000,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert decoder.cache_budget(policy, GeneratorConfig()) + 1 == 1000
    assert decoder.cache_budget(policy, GeneratorConfig(cache_gb=2**-20)) + 1 == 8
