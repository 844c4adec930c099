"""The built-in server, as any HTTP client meets it."""

import json
import pickle
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import httpx
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.servers.serve import messages
from tandem.types import Request, Sampling, Tokens
from tests.launch.processes import eventually
from tests.servers.servers import on_a_thread
from tests.support import engine_of, generate, policy_of, random_ids, tiny_model, write_project

GOOD = {"prompt_ids": [5, 6, 7], "max_new_tokens": 4, "samples": 2}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("server"))


@pytest.fixture
def served(project):
    # Room for a few samples only, so that requests wait for each other.
    with (
        on_a_thread(project, "secret", **{"generator.cache_gb": 60 * 256 / 2**30}) as (url, worker),
        httpx.Client(base_url=url, headers={"Authorization": "Bearer secret"}, trust_env=False, timeout=120) as client,
    ):
        yield client, worker


def over_http(client, request):
    body = {"prompt_ids": request.context.ids, "samples": request.samples, "seed": request.seed}
    return client.post("/generate", json=body | asdict(request.sampling)).raise_for_status().json()["samples"]


def in_process(model, requests):
    fields = ("ids", "logprobs", "finish_reason", "entropy")
    groups = generate(engine_of(policy_of(model)), requests)
    return [[{name: vars(sample)[name] for name in fields} for sample in group] for group in groups]


def upload(client, version, weights):
    return client.post(f"/weights/upload?version={version}", content=safetensors.torch.save(weights))


def test_requests_share_steps_and_get_the_bits_of_the_trainers_own_engine(served, monkeypatch):
    (client, worker), rng, together = served, random.Random(0), []
    requests = [
        Request(
            Tokens(random_ids(rng, rng.choice([1, 3, 9, 70]))),
            rng.randint(1, 4),
            seed,
            Sampling(8, 0.8, 0.9, 30, ("a",), 0.2, 1.5),
        )
        for seed in range(16)
    ]
    engine, release = worker._model.engine, threading.Event()
    step = engine.step

    def watched():
        together.append(len({completion.request.seed for completion in engine.scheduler.running}))
        return step()

    monkeypatch.setattr(engine, "step", watched)
    worker._driver._inbox.put([release.wait])
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda request: over_http(client, request), requests)
        eventually(lambda: worker._driver._inbox.qsize() > 1)
        release.set()
        assert list(replies) == in_process(tiny_model(), requests)
    assert max(together) > 1


def test_nothing_is_served_between_two_versions(served):
    (client, _), request = served, Request(Tokens([5, 6, 7] * 20), 2, 0, Sampling(5))
    before, new = over_http(client, request), tiny_model(seed=1)
    weights, end = dict(new.state_dict()), {"version": "b", "stop_token_ids": [2]}
    norm = weights.pop("model.norm.weight")

    assert upload(client, "b", weights).status_code == 409
    client.post("/weights/begin", json={"version": "b"}).raise_for_status()
    upload(client, "b", weights).raise_for_status()
    assert "model.norm.weight" in client.post("/weights/end", json=end).json()["error"]
    assert client.post("/generate", json=GOOD).status_code == 409
    assert "model.nrom.weight" in upload(client, "b", {"model.nrom.weight": norm}).json()["error"]
    assert upload(client, "b", {"model.norm.weight": norm[1:]}).status_code == 400
    assert client.post("/weights/upload?version=b", content=pickle.dumps({"model.norm.weight": 1})).status_code == 400
    assert "shared" in client.post("/weights/disk", json={"version": "b", "folder": "no such folder"}).json()["error"]
    upload(client, "b", {"model.norm.weight": norm}).raise_for_status()
    client.post("/weights/end", json=end).raise_for_status()

    assert before != over_http(client, request) == in_process(new, [request])[0]
    assert client.post("/generate", json=GOOD | {"version": "a"}).status_code == 409


def test_an_update_or_a_hang_up_ends_a_request_in_flight(served):
    (client, worker), endless = served, {"prompt_ids": [5], "max_new_tokens": 50, "samples": messages.MAX_SAMPLES}
    body = json.dumps(endless)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: worker._model.engine.busy)
    request = Request(Tokens([5, 6]), 3, 0, Sampling(20))
    assert over_http(client, request) == in_process(tiny_model(), [request])[0]

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(client.post, "/generate", json=endless)
        eventually(lambda: worker._model.engine.busy)
        client.post("/weights/begin", json={"version": "b"})
        assert reply.result().status_code == 409


def test_bad_requests_get_a_4xx_and_the_server_lives_on(served):
    client, _ = served
    expected = client.post("/generate", json=GOOD).json()
    wrong = [{"prompt_ids": []}, {"prompt_ids": [52]}, {"prompt_ids": [-1]}, {"prompt_ids": "text"}, {"samples": 10**9}]
    wrong += [{"max_new_tokens": 1022}, {"max_new_tokens": 0}, {"temperature": 1e-45}, {"top_p": 0}, {"stop": [""]}]
    wrong += [
        {"top_k": 2**70},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"n": 2},
        {"stop": ["\ud800"]},
        {"temperature": float("nan")},
    ]
    for body in [*(json.dumps(GOOD | change) for change in wrong), "", "[]", "{", "[" * 100_000, b"\xff\xfe"]:
        assert client.post("/generate", content=body).status_code == 400, body
    for path in ("begin", "disk", "group", "broadcast", "upload", "end"):
        assert client.post(f"/weights/{path}", content=b"{}").status_code == 400
    oversized = b" " * (messages.MAX_JSON_BYTES + 1)
    assert client.post("/generate", content=oversized).status_code == 413
    assert client.post("/generate", content=iter([oversized])).status_code == 413  # with no length declared
    assert client.get("/generate").status_code == 405 and client.get("/nothing").status_code == 404

    @given(st.sampled_from(sorted(messages.Generate.model_fields)), JSON)
    def any_value(field, value):
        if field != "samples" or not isinstance(value, int) or not 50 < value <= messages.MAX_SAMPLES:
            assert client.post("/generate", content=json.dumps(GOOD | {field: value})).status_code in (200, 400, 409)

    any_value()
    assert client.post("/generate", json=GOOD).json() == expected


def test_an_upload_has_a_limit_and_a_type(served):
    (client, worker), path = served, "/weights/upload?version=b"
    norm = tiny_model().state_dict()["model.norm.weight"]
    body = safetensors.torch.save({"model.norm.weight": norm})
    client.post("/weights/begin", json={"version": "b"}).raise_for_status()
    worker.max_upload_bytes = len(body)
    for content, status in ((body, 200), (body + b" ", 413), (body[:-1], 400), (b"", 400)):
        assert client.post(path, content=content).status_code == status
        assert client.post(path, content=iter([content[:9], content[9:]])).status_code == status  # no length declared
    assert upload(client, "b", {"model.norm.weight": norm.half()}).status_code == 400


def test_all_but_health_needs_the_token(served):
    client, _ = served
    for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer sécret".encode()}):
        with httpx.Client(base_url=client.base_url, headers=headers, trust_env=False) as stranger:
            assert stranger.get("/health").status_code == 200
            assert stranger.get("/info").status_code == 401
            assert stranger.post("/weights/begin", json={"version": "b"}).status_code == 401
    assert client.post("/generate", json=GOOD, headers={"Origin": "null"}).status_code == 403
    assert client.post("/generate", json=GOOD).status_code == 200


def test_diverged_weights_fail_the_request_and_not_the_server(served):
    client, _ = served
    for version, factor, status in (("a", torch.nan, 422), ("b", 1.0, 200)):
        client.post("/weights/begin", json={"version": version})
        upload(client, version, {name: weight * factor for name, weight in tiny_model().state_dict().items()})
        client.post("/weights/end", json={"version": version, "stop_token_ids": [2]})
        reply = client.post("/generate", json=GOOD)
        assert reply.status_code == status
        assert reply.json().get("kind") == {422: "Diverged", 200: None}[status]
