"""The vLLM and SGLang clients, against replies recorded from real servers, and against changed copies of them."""

import asyncio
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.engine.completion import Stops
from tandem.errors import TandemError
from tandem.servers.clients.connection import ServerFailed
from tandem.types import Request, Sampling, Tokens
from tests.servers import conversation
from tests.servers.conversation import converse, engine_of, playback, recorded
from tests.support import tiny_tokenizer

INVITATION = {"host": "127.0.0.1", "port": 1, "name": "group", "size": 2, "backend": "gloo", "seconds": 1.0}
PARIS = -0.7565  # from transformers
GENERATE = {"vllm": "/v1/completions", "sglang": "/generate"}


def play(name, exchanges):
    return asyncio.run(converse(engine_of(name, "http://127.0.0.1:1", None, playback(exchanges)), "folder", INVITATION))


def changed(name, path, old, new):
    exchanges = recorded(name)
    exchange = next(exchange for exchange in exchanges if exchange["request"][1] == path)
    assert old in json.dumps(exchange["reply"])
    exchange["reply"] = json.loads(json.dumps(exchange["reply"]).replace(old, new))
    return exchanges


@pytest.mark.parametrize("name", GENERATE)
def test_the_recorded_conversation(name):
    exchanges = recorded(name)
    found = play(name, exchanges)
    assert not exchanges and found["description"].workers == 1 and not found["description"].no_broadcast
    first, second = found["greedy"]
    assert first is not second and first.ids == second.ids and (len(first.ids), first.weight_version) == (3, 7)
    assert first.logprobs[0] == pytest.approx(PARIS, abs=1e-4) and first.entropy == -sum(first.logprobs)
    assert [(sample.ids, sample.finish_reason) for sample in found["stopped by a text"]] == [([7042], "stop")]
    assert len(found["sampled"]) == 2


@pytest.mark.parametrize(
    ("name", "path", "old", "new", "error", "message"),
    [
        ("vllm", "/reset_prefix_cache", "true", "false", ServerFailed, "prefix cache"),
        ("vllm", "/v1/completions", '"length"', '"abort"', ServerFailed, "abort"),
        ("sglang", "/generate", '"type": "length"', '"type": "abort"', ServerFailed, "abort"),
        ("sglang", "/update_weights_from_disk", "true", "false", ServerFailed, "update_weights_from_disk"),
        ("sglang", "/generate", "tandem-test-7", "tandem-test-6", TandemError, "holds weight version tandem-test-6"),
        ("sglang", "/generate", "tandem-test-7", "default", ServerFailed, "restarted"),
    ],
)
def test_failures_that_come_with_status_200(name, path, old, new, error, message):
    with pytest.raises(error, match=message):
        play(name, changed(name, path, old, new))


def test_min_p_and_a_penalty_are_sent_or_refused(monkeypatch):
    for name, request in conversation.REQUESTS.items():
        monkeypatch.setitem(
            conversation.REQUESTS, name, replace(request, sampling=replace(request.sampling, min_p=0.2))
        )
    expected = json.loads(json.dumps(recorded("sglang")).replace('"min_p": 0.0', '"min_p": 0.2'))
    play("sglang", expected)
    with pytest.raises(TandemError, match=r"rollout\.min_p: SGLang"):
        play(
            "sglang",
            changed("sglang", "/server_info", '"tp_size"', '"enable_deterministic_inference": true, "tp_size"'),
        )

    for name, request in conversation.REQUESTS.items():
        conversation.REQUESTS[name] = replace(request, sampling=replace(request.sampling, repetition_penalty=1.3))
    text = json.dumps(recorded("vllm")).replace('"min_p": 0.0', '"min_p": 0.2')
    play("vllm", json.loads(text.replace('"repetition_penalty": 1.0', '"repetition_penalty": 1.3')))


def test_vllms_version_is_checked_after_each_request():
    exchanges = recorded("vllm")
    paths = [exchange["request"][1] for exchange in exchanges]
    exchanges[paths.index("/v1/completions") + 1]["reply"]["weight_version"] = "another"
    with pytest.raises(TandemError, match="holds weight version another"):
        play("vllm", exchanges)


def test_replicas_behind_one_url_are_counted_and_get_no_broadcast():
    description = play("sglang", changed("sglang", "/server_info", '"dp_size": 1', '"dp_size": 4'))["description"]
    assert description.replicas == 4 and "--dp-size" in description.no_broadcast


def test_a_completion_cut_short_or_not_finite_is_an_error():
    engine = engine_of("vllm", "http://127.0.0.1:1", None, playback([]))
    with pytest.raises(TandemError, match="cut a completion to 2 of 3"):
        engine.to_turn(Request(Tokens([1]), 1, 0, Sampling(3)), [5, 6], [-1.0, -1.0], "length")
    with pytest.raises(TandemError, match="not finite"):
        engine.to_turn(Request(Tokens([1]), 1, 0, Sampling(2)), [5, 6], [-1.0, None], "length")


STOPS = Stops(frozenset([2]), tiny_tokenizer())


@given(
    st.lists(st.sampled_from([2, *[4, 5, 6] * 5]), min_size=1, max_size=12),
    st.lists(st.text("abc", min_size=1), max_size=2),
)
def test_a_completion_ends_where_the_builtin_engine_would_end_it(ids, texts):
    engine, sampling = (
        engine_of("sglang", "http://127.0.0.1:1", None, playback([])),
        Sampling(len(ids), stop=tuple(texts)),
    )
    engine.stops = STOPS
    end = next((length for length in range(1, len(ids) + 1) if STOPS.ends(ids[:length], sampling)), None)
    sample = engine.to_turn(Request(Tokens([1]), 1, 0, sampling), ids, [-1.0] * len(ids), "length")
    assert (sample.ids, sample.finish_reason) == (ids[:end], "stop" if end else "length")
    assert len(sample.logprobs) == len(sample.ids)
