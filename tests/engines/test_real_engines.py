"""SmolLM2 on real vLLM and SGLang servers: `make test-engines`. TANDEM_RECORD=1 also rewrites the recorded replies."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

import tandem
from tandem.servers.weights.broadcast import Link
from tests.servers import conversation
from tests.servers.servers import as_processes, eventually, is_gone, servers_of
from tests.support import as_groups, padded_logprobs, rollouts, steps, train

pytestmark = pytest.mark.skipif("TANDEM_ENGINES" not in os.environ, reason="needs `make test-engines`")

MODEL, TOKEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "a-secret-of-these-tests"
# Longer than a block of vLLM's prefix cache, and the same at every step, so that a stale cache would show.
PROMPTS = [f"{'Here is a list: one, two, three, four. ' * 10}Now write about {topic}." for topic in ("cats", "rain")]


@pytest.fixture(scope="module")
def model():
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
        pairs = zip(lines, padded_logprobs(start, as_groups(lines), temperature), strict=True)
        return max(float((torch.tensor(line["logprobs"]) - expected).abs().max()) for line, expected in pairs)

    gaps = [line["logprob_gap/max"] for line in steps(result)]
    moved = [distance_from_start(rollouts(result, step)[:2]) for step in (1, 2, 3)]
    print("gaps", gaps, "probes", [line["logprob_gap/probe"] for line in steps(result)], "from the start", moved)
    assert len(gaps) == 3 and max(gaps) < 1e-3
    assert moved[0] < 1e-3 and min(moved[1:]) > 1e-2  # so stale weights would have shown
    assert len({tuple(line["completion_ids"]) for line in rollouts(result, 1)}) > 4
    return result


def test_started_with_a_broadcast(project, model):
    processes, tokens = [], set()

    class Look(tandem.Callback):
        def on_step(self, state, metrics, groups):
            processes[:] = servers_of(os.getpid())
            tokens.add(processes[0].environ()["TANDEM_TOKEN"])
            assert not any(token in word for token in tokens for process in processes for word in process.cmdline())

    sampling = {"rollout__temperature": 1.0, "rollout__top_p": 0.9, "rollout__top_k": 20}
    result = three_steps(project, model, [Look()], generator__weight_sync="broadcast", **sampling)
    assert len(processes) > 2
    eventually(lambda: all(map(is_gone, processes)))
    assert tokens.pop() not in (result.run_dir / "servers/server-0.log").read_text()


def test_an_agent_of_two_turns(project):
    async def play(episode):
        messages = [*episode.messages, await episode.chat(episode.messages, max_tokens=4)]
        await episode.chat([*messages, {"role": "user", "content": "Are you sure?"}], max_tokens=4)

    result = train(project, python={"rewards": [varied], "dataset": PROMPTS, "agent": play}, rollout__max_new_tokens=40)
    assert all(line["episodes/turns"] == 2 and line["logprob_gap/max"] < 1e-3 for line in steps(result))
    assert len({tuple(line["completion_ids"]) for line in rollouts(result, 1)}) > 4


def test_started_with_an_adapter(project, model, engine):
    sent = set()

    class Look(tandem.Callback):
        def on_step(self, state, metrics, groups):
            sent.update(path.name for path in project.parent.glob("run/servers/weights/*/*.safetensors"))

    three_steps(project, model, [Look()], lora__rank=8, optimizer__lr=1e-3)
    assert sent == ({"adapter_model.safetensors"} if engine == "vllm" else set())  # on a CPU, SGLang gets it merged


def test_attached_with_a_folder(project, model, engine, monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", TOKEN)
    with as_processes(project, 1, TOKEN, seconds=900) as servers:
        ((url, server),) = servers.items()
        processes = servers_of(server.pid)
        for path in ("/collective_rpc", "/v1/completions", "/generate", "/update_weights_from_disk"):
            assert httpx.post(url + path, json={}, trust_env=False).status_code == 401
        result = three_steps(project, model, generator__urls=[url], generator__weight_sync="disk", rollout__stop=["e "])
        lines = [line for step in (1, 2, 3) for line in rollouts(result, step)]
        assert any(line["finish_reason"] == "stop" and "e " in line["completion"] for line in lines)
        assert all(line["finish_reason"] == "stop" for line in lines if "e " in line["completion"])
        converse(engine, url, model)
    eventually(lambda: all(map(is_gone, processes)))
    assert TOKEN not in project.with_name("serve-0.log").read_text()


def converse(engine, url, model):
    norm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model.norm.weight.detach()
    link, recorder = Link(url, 2, "gloo", 600.0), conversation.Recorder(private=model)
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
