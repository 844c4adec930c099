"""What a server refuses: requests that would take much memory, and a second trainer."""

import json
import tracemalloc

import httpx
import pytest
from pydantic import ValidationError

from tandem.errors import TandemError
from tandem.servers.serve import messages
from tests.servers.servers import on_a_thread
from tests.servers.test_pool import pool_of

MANY = 300_000


def test_a_bloated_request_is_refused_before_it_is_parsed(project):
    bodies = [
        b'{"max_new_tokens": 1, "prompt_ids": [' + b"-1," * MANY + b"1]}",
        b'{"names": [' + b"[]," * MANY + b"1]}",
        b"{" + b"".join(b'"%d": 1,' % key for key in range(5000)) + b'"version": "a"}',
        b"[" * MANY,
        b'"' + b'\\"' * MANY,
    ]
    with on_a_thread(project) as (url, _), httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
        client.post("/weights/begin", json={"version": "a"}).raise_for_status()
        for body in bodies:
            as_header = len(body).to_bytes(8, "little") + body
            for path, content in [
                ("/generate", body),
                ("/weights/end", body),
                ("/weights/upload?version=a", as_header),
            ]:
                tracemalloc.start()
                reply = client.post(path, content=content)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                assert reply.status_code == 400 and "has more than" in reply.json()["error"]
                assert peak < 20e6


def test_brackets_in_a_text_do_not_count_and_a_list_has_one_error():
    body = json.dumps({"prompt_ids": [-1] * 9, "max_new_tokens": 1, "stop": ['"\\[{:,' * 500]}).encode()
    messages.check_size(body, values=12)
    with pytest.raises(ValidationError) as caught:
        messages.Generate.model_validate_json(body)
    assert caught.value.error_count() == 1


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
