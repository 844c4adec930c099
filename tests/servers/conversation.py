"""One conversation with vLLM or SGLang. tests/engines holds it with real servers; `make test` plays it back."""

import json
from pathlib import Path

import httpx

from tandem.engine.completion import Stops
from tandem.servers.clients.base import Version
from tandem.servers.clients.connection import Connection
from tandem.servers.pool import CLIENTS
from tandem.types import Request, Sampling, Tokens

RECORDINGS = Path(__file__).with_name("recorded")
PROMPT, WORDS = [504, 3575, 282, 4649, 314], {7042: " Paris", 30: "."}  # SmolLM2's "The capital of France is"
REQUESTS = {
    "sampled": Request(Tokens(PROMPT), 2, 2**62, Sampling(3, temperature=0.7)),
    "greedy": Request(Tokens(PROMPT), 2, 0, Sampling(3, temperature=0.0)),
    "stopped by a text": Request(Tokens(PROMPT), 1, 0, Sampling(3, temperature=0.0, stop=("ari",))),
}
NORM = {"model.norm.weight": (576,)}
UNCHECKED = {"master_port", "group_name", "invitation", "model_path", "weights_path", "lora_path"}  # differ each time
SETTINGS = (
    "dp_size",
    "tp_size",
    "pp_size",
    "device",
    "enable_lora",
    "skip_tokenizer_init",
    "max_req_input_len",
    "version",
)


class Words:
    is_fast = True

    def decode(self, ids, **options):
        return "".join(WORDS.get(token, " ?") for token in ids)


def engine_of(name, url, token, transport):
    engine = CLIENTS[name](Connection(url, token, 600, transport), Stops(frozenset([2]), Words()))
    engine.version = Version(7, "test")
    return engine


async def converse(engine, folder, invitation):
    """The weights in `folder` and in the broadcast are the model's own."""
    found = {"description": await engine.describe()}
    await engine.begin_update()
    await engine.load_folder(folder)
    await engine.end_update()
    for name, request in REQUESTS.items():
        found[name] = await engine.generate(request)
    await engine.begin_update()
    await engine.join_group(invitation)
    await engine.receive([NORM], "float32")
    await engine.end_update()
    await engine.detach()
    return found


def asked(request):
    def blank(fields):
        return {name: "..." if name in UNCHECKED and value else value for name, value in fields.items()}

    return [request.method, request.url.raw_path.decode(), json.loads(request.content or "null", object_hook=blank)]


class Recorder(httpx.AsyncHTTPTransport):
    def __init__(self, private):
        super().__init__()
        self.exchanges, self.private = [], private

    async def handle_async_request(self, request):
        reply = await super().handle_async_request(request)
        text = (await reply.aread()).decode().replace(self.private, "MODEL")
        body = json.loads(text) if text[:1] in ("{", "[") else text
        if request.url.path == "/server_info":  # hundreds of settings, and the keys
            body = {name: body[name] for name in SETTINGS if name in body}
        self.exchanges.append({"request": asked(request), "status": reply.status_code, "reply": body})
        return reply


def recorded(name):
    return [json.loads(line) for line in (RECORDINGS / f"{name}.jsonl").read_text().splitlines()]


def playback(exchanges):
    """It takes only the requests that the real server was sent, in their order."""

    def answer(request):
        exchange = exchanges.pop(0)
        assert asked(request) == exchange["request"]
        return httpx.Response(exchange["status"], json=exchange["reply"])

    return httpx.MockTransport(answer)
