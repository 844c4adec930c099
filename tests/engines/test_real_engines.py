"""SmolLM2 on real vLLM and SGLang servers: `make test-engines`. TANDEM_RECORD=1 also rewrites the recorded replies."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import httpx
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

import tandem
from tandem.servers.weights.broadcast import Link
from tests.launch.processes import are_gone, eventually
from tests.servers import conversation
from tests.servers.servers import as_processes, servers_of
from tests.support import as_trees, padded_logprobs, rollouts, steps, train

pytestmark = pytest.mark.skipif("TANDEM_ENGINES" not in os.environ, reason="needs `make test-engines`")

MODEL, TOKEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "a-secret-of-these-tests"
# Longer than a block of vLLM's prefix cache, and the same at every step, so that a stale cache would show.
PROMPTS = [f"{'Here is a list: one, two, three, four. ' * 10}Now write about {topic}." for topic in ("cats", "rain")]


@pytest.fixture(scope="module")
def model():
    if isinstance(cached := try_to_load_from_cache(MODEL, "model.safetensors"), str):
        return str(Path(cached).parent)
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    script = (
        "import huggingface_hub as hub\n"
        f"print(hub.snapshot_download({MODEL!r}, allow_patterns=['*.json', '*.txt', 'model.safetensors'],"
        " ignore_patterns=['*_results.json', 'trainer_state.json']))"
    )
    return subprocess.check_output([sys.executable, "-c", script], env=online, text=True).splitlines()[-1]


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture
def project(tmp_path, model, engine):
    python = Path(os.environ["TANDEM_ENGINES"], engine, "bin/python").absolute()
    (tmp_path / "config.toml").write_text(
        f"model.name = {json.dumps(model)}\n"
        "rollout = {prompts_per_step = 2, group_size = 4, max_new_tokens = 12, temperature = 0.7}\n"
        f'generator = {{engine = "{engine}", python = {json.dumps(str(python))}, cache_gb = 1.0}}\n'
        "optimizer.lr = 1e-4\n"
        "run.steps = 3\n"
    )
    return tmp_path / "config.toml"


def varied(completion_ids, **_):
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def three_steps(project, model, callbacks=(), **overrides):
    result = train(project, python={"rewards": [varied], "dataset": PROMPTS, "callbacks": callbacks}, **overrides)
    start, temperature = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        overrides.get("rollout__temperature", 0.7),
    )

    @torch.no_grad()
    def distance_from_start(lines):
        pairs = zip(lines, padded_logprobs(start, as_trees(lines), temperature), strict=True)
        return max(float((torch.tensor(line["logprobs"]) - expected).abs().max()) for line, expected in pairs)

    gaps = [line["logprob_gap/max"] for line in steps(result)]
    moved = [distance_from_start(rollouts(result, step)[:2]) for step in (1, 2, 3)]
    print("gaps", gaps, "probes", [line["logprob_gap/probe"] for line in steps(result)], "from the start", moved)
    assert len(gaps) == 3 and max(gaps) < 1e-3
    assert moved[0] < 1e-3 and min(moved[1:]) > 1e-2  # so stale weights would have shown
    assert len({tuple(line["completion_ids"]) for line in rollouts(result, 1)}) > 4
    return result


@torch.no_grad()
def least_share_of_the_likeliest(model, lines, penalty):
    """Over the sampled tokens, by unmodified transformers. Below min_p, a filter or the penalty was not applied."""
    start, shares = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    for line in lines:
        ids = torch.tensor([line["prompt_ids"] + line["completion_ids"]])
        logits = start(ids).logits
        for end in range(len(line["prompt_ids"]), ids.shape[1]):
            scores = RepetitionPenaltyLogitsProcessor(penalty)(ids[:, :end], logits[:, end - 1])[0]
            shares.append(float((scores[ids[0, end]] - scores.max()).exp()))
    return min(shares)


def test_started_with_a_broadcast(project, model, engine, caplog):
    processes, tokens = [], set()

    class Look(tandem.Callback):
        def on_step(self, state, metrics, groups):
            processes[:] = servers_of(os.getpid())
            tokens.add(processes[0].environ()["TANDEM_TOKEN"])
            assert not any(token in word for token in tokens for process in processes for word in process.cmdline())

    penalty = 1.5 if engine == "vllm" else 1.0
    sampling = {"rollout__temperature": 1.0, "rollout__top_p": 0.9, "rollout__top_k": 20, "rollout__min_p": 0.2}
    sampling |= {"rollout__repetition_penalty": penalty}
    result = three_steps(project, model, [Look()], data__max_prompt_tokens=200, **sampling)
    assert caplog.messages.count("The servers get the weights by gloo broadcast.") == 1
    assert 0.199 < least_share_of_the_likeliest(model, rollouts(result, 1), penalty) < 0.5
    assert len(processes) > 2
    eventually(lambda: are_gone(processes))
    assert tokens.pop() not in (result.run_dir / "servers/server-0.log").read_text()


def test_started_with_an_adapter_and_prompts_that_fill_the_context(project, model, engine, tmp_path):
    short, sent = tmp_path / "short", set()
    shutil.copytree(model, short)
    settings = json.loads((short / "config.json").read_text())
    (short / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 128}))
    (tmp_path / "held.jsonl").write_text(json.dumps({"prompt": PROMPTS[0]}))

    class Look(tandem.Callback):
        def on_step(self, state, metrics, groups):
            sent.update(path.name for path in project.parent.glob("run/servers/weights/*/*.safetensors"))

    filling = {
        "model__name": short,
        "data__overlong": "truncate",
        "data__eval": str(tmp_path / "held.jsonl"),
        "eval__max_new_tokens": 1,
    }
    result = three_steps(project, model, [Look()], lora__rank=8, optimizer__lr=1e-3, **filling)
    longest = max(len(line["prompt_ids"] + line["completion_ids"]) for line in rollouts(result, 1))
    assert longest == {"vllm": 128, "sglang": 122}[engine]
    assert sent == ({"adapter_model.safetensors"} if engine == "vllm" else set())  # on a CPU, SGLang gets it merged


def two_turns(project, **overrides):
    async def play(episode):
        messages = [*episode.messages, await episode.chat(episode.messages, max_tokens=4)]
        await episode.chat([*messages, {"role": "user", "content": "Are you sure?"}], max_tokens=4)

    python = {"rewards": [varied], "dataset": PROMPTS, "agent": play}
    result = train(project, "agent", python=python, rollout__max_new_tokens=40, run__steps=2, **overrides)
    print("gaps of two turns", [line["logprob_gap/max"] for line in steps(result)])
    assert [(line["episodes/turns"], line["logprob_gap/max"] < 1e-3) for line in steps(result)] == [(2, True)] * 2
    assert len({tuple(line["completion_ids"]) for line in rollouts(result, 1)}) > 4


def test_attached_with_a_folder_and_then_for_an_agent(project, model, engine, monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", TOKEN)
    with as_processes(project, 1, TOKEN, seconds=900) as servers:
        ((url, server),) = servers.items()
        processes = servers_of(server.pid)
        for path in ("/collective_rpc", "/v1/completions", "/generate", "/update_weights_from_disk"):
            assert httpx.post(url + path, json={}, trust_env=False).status_code == 401
        assert nccl_of(engine, url) == {}
        stop = ["e ", *(f"never {number}" for number in range(40))]  # more than either engine takes
        result = three_steps(project, model, generator__urls=[url], generator__weight_sync="disk", rollout__stop=stop)
        lines = [line for step in (1, 2, 3) for line in rollouts(result, step)]
        assert any(line["finish_reason"] == "stop" and "e " in line["completion"] for line in lines)
        assert all(line["finish_reason"] == "stop" for line in lines if "e " in line["completion"])
        two_turns(project, generator__urls=[url])
        converse(engine, url, model)
    eventually(lambda: are_gone(processes))
    assert TOKEN not in project.with_name("serve-0.log").read_text()


def nccl_of(engine, url):
    """A trainer asks this only of a server on a GPU."""
    with httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60
    ) as client:
        if engine == "sglang":
            return client.get("/tandem_describe_nccl").json()
        return json.loads(client.post("/collective_rpc", json={"method": "tandem_describe_nccl"}).json()["results"][0])


def converse(engine, url, model):
    norm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model.norm.weight.detach()
    link, recorder = Link(url, 2, "gloo", 600.0, engine == "vllm"), conversation.Recorder(private=model)
    threading.Thread(target=lambda: eventually(lambda: link.group, 600).broadcast(norm, 0).wait(), daemon=True).start()
    found = asyncio.run(
        conversation.converse(conversation.engine_of(engine, url, TOKEN, recorder), model, link.invitation)
    )
    link.ended.set()
    link.thread.join()
    assert [sample.ids for sample in found["stopped by a text"]] == [[7042]]
    if os.environ.get("TANDEM_RECORD"):
        lines = "".join(json.dumps(exchange) + "\n" for exchange in recorder.exchanges)
        (conversation.RECORDINGS / f"{engine}.jsonl").write_text(lines)
