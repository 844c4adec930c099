"""What a server refuses: requests that would take much memory, and a second trainer."""

import itertools
import json

import httpx
import pytest
import torch
from pydantic import ValidationError

from tandem.errors import TandemError
from tandem.servers.serve import messages
from tests.servers.servers import on_a_thread
from tests.servers.test_pool import pool_of

REQUEST = {"prompt_ids": [5, 6], "max_new_tokens": 3}
EXTREMES = {
    "temperature": [1e-12, 1e12],
    "top_p": [5e-324, 1e-30],
    "top_k": [1, 2**63 - 1],
    "min_p": [5e-324, 1],
    "repetition_penalty": [1e-6, 1e6],
    "seed": [2**64 - 1],
    "first_sample": [2**63 - 1],
    "offset": [1],
}


@pytest.fixture
def served(project):
    with on_a_thread(project) as (url, worker), httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
        yield client, worker


def test_a_body_has_room_for_a_prompt_and_for_the_weights_but_little_more(served):
    client, _ = served
    assert client.post("/generate", json={"prompt_ids": [51] * 1023, "max_new_tokens": 1}).status_code == 200
    client.post("/weights/begin", json={"version": "a"}).raise_for_status()
    body = b'{"max_new_tokens": 1, "prompt_ids": [' + b"-1," * 300_000 + b"1]}"
    assert client.post("/generate", content=body).status_code == 413
    assert client.post("/weights/end", content=body).status_code == 413
    reply = client.post("/weights/upload?version=a", content=len(body).to_bytes(8, "little") + body)
    assert "header is too large" in reply.json()["error"]


def test_a_list_has_one_error():
    with pytest.raises(ValidationError) as caught:
        messages.Generate.model_validate_json(json.dumps({"prompt_ids": [-1] * 9, "max_new_tokens": 1}))
    assert caught.value.error_count() == 1


def test_many_samples_of_a_long_prompt_are_refused(served, monkeypatch):
    monkeypatch.setattr(messages, "MAX_TOKENS", 20)
    assert [served[0].post("/generate", json=REQUEST | {"samples": n}).status_code for n in (4, 5)] == [200, 400]


def test_every_pair_of_extreme_settings_is_served_and_the_narrowest_draw_the_likeliest_token(served):
    client, _ = served

    def drawn(**settings):
        reply = client.post("/generate", json=REQUEST | {"samples": 2} | settings)
        assert reply.status_code == 200, (settings, reply.text)
        return [sample["ids"] for sample in reply.json()["samples"]]

    settings = [{name: value} for name, values in EXTREMES.items() for value in values]
    for first, second in itertools.combinations(settings, 2):
        drawn(**first | second)
    for narrow in ({"temperature": 1e-12}, {"top_p": 5e-324}, {"top_p": 1e-30}, {"top_k": 1}, {"min_p": 1}):
        assert drawn(**narrow) == drawn(temperature=0), narrow


def test_a_failure_of_the_engine_fails_the_request_and_not_the_server(served, monkeypatch):
    client, worker = served
    with monkeypatch.context() as broken:
        broken.setattr(worker._model.engine, "step", lambda: torch.empty(-1))
        assert client.post("/generate", json=REQUEST).status_code == 500
    assert client.post("/generate", json=REQUEST).status_code == 200


def test_a_broadcast_to_a_server_that_another_trainer_has_taken_ends_the_run(project):
    settings = {"generator.weight_sync": "broadcast", "generator.timeout": 60}
    with (
        on_a_thread(project) as (url, _),
        pool_of(project, url, **settings) as ours,
        pool_of(project, url, **settings) as theirs,
    ):
        ours.publish(0)
        theirs.publish(0)
        with pytest.raises(TandemError, match="in use by another trainer"):
            ours.publish(1)
        assert theirs.publish(1)["servers"] == 1
