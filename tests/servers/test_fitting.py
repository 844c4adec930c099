"""What vLLM and SGLang are told, and sent, so that it fits them: the context, the adapter and the transport."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
import torch
import transformers

from tandem.errors import InputError
from tandem.model import loading, lora
from tandem.servers import pool
from tandem.servers.clients.base import Description
from tandem.servers.clients.builtin import BuiltinClient
from tandem.servers.clients.commands import engine_command
from tandem.servers.context import needed_context
from tandem.servers.standalone.tandem_transfer import describe_nccl
from tandem.servers.weights import choice
from tandem.servers.weights.adapters import as_served
from tandem.types import DeviceAssignment, Placement, Request, Sampling, Tokens
from tests.servers.conversation import engine_of, playback, recorded
from tests.servers.servers import on_a_thread
from tests.servers.test_pool import pool_of
from tests.servers.test_starting import config_with
from tests.support import rollouts, save_tiny_model, tiny_model, train, write_project

GPU = DeviceAssignment(("0",))
OURS = {"build": "2.29.7", "gpu": "a"}
SAME = {"build": "2.29.7", "gpu": "b"}
NEWER = {"build": "2.30.7", "gpu": "b"}


@pytest.mark.parametrize(
    ("settings", "generation", "theirs", "way", "reason"),
    [
        ({}, "separate", [SAME, SAME], "nccl", None),
        ({}, "separate", [SAME, NEWER], "disk", "NCCL 2.29.7 and the server at there has 2.30.7"),
        ({}, "separate", [], "disk", "there does not report"),
        ({}, "attached", [NEWER], "disk", "2.30.7"),  # the job's own nodes
        ({}, "shared", [OURS], "disk", "share"),
        ({"generator__urls": ["there"]}, "attached", [NEWER], "gloo", "2.30.7"),
        ({"generator__urls": ["there"]}, "attached", [OURS], "gloo", "on the trainer's GPU"),
        ({"generator__weight_sync": "broadcast"}, "separate", [NEWER], "gloo", "2.30.7"),
        ({"generator__engine": "builtin"}, "attached", [{}], "http", "does not report"),
        ({"generator__engine": "builtin"}, "attached", [SAME], "nccl", None),
    ],
)
def test_nccl_is_chosen_only_where_it_can_work(monkeypatch, settings, generation, theirs, way, reason):
    monkeypatch.setattr(choice, "describe_nccl", lambda: OURS)
    config = config_with(**{"generator__engine": "sglang"} | settings)
    replica = SimpleNamespace(url="there", description=Description(on_gpu=True, nccl=tuple(theirs)))
    chosen, why = choice.choose_way(config, Placement(generation, GPU), [replica])
    assert chosen == way and (reason in why if reason else why is None)


def test_sglang_is_started_with_the_trainers_allocator_for_nccl(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 29, 7))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="a"))
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    builds = []
    for value in (None, "0", "1"):
        if value:
            monkeypatch.setenv("NCCL_CUMEM_ENABLE", value)
        ours = describe_nccl()
        command = engine_command(config_with(generator__engine="sglang"), GPU, "127.0.0.1", 1)
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", command.variables.get("NCCL_CUMEM_ENABLE", "0"))  # as SGLang does
        assert describe_nccl() == ours
        builds.append(ours["build"])
    assert len(set(builds)) == 3


def test_sglangs_weight_group_listens_on_the_interface_that_it_serves(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"fast0": [SimpleNamespace(address="192.0.2.1")]})  # only parsed
    command = engine_command(config_with(generator__engine="sglang"), GPU, "192.0.2.1", 1)
    assert command.variables["GLOO_SOCKET_IFNAME"] == "fast0"


@pytest.mark.parametrize(("name", "status"), [("vllm", 200), ("sglang", 200), ("sglang", 404)])
def test_a_server_on_a_gpu_is_asked_for_its_nccl(name, status):
    text = json.dumps(recorded(name)).replace('"cpu"', '"cuda"').replace(r"\"on_gpu\": false", r"\"on_gpu\": true")
    exchanges = json.loads(text)
    first_update = next(index for index, each in enumerate(exchanges) if each["request"][1].startswith("/pause"))
    request, reply = {
        "vllm": (
            ["POST", "/collective_rpc", {"method": "tandem_describe_nccl", "kwargs": {}}],
            {"results": [json.dumps(SAME)]},
        ),
        "sglang": (["GET", "/tandem_describe_nccl", None], SAME),
    }[name]
    exchanges[first_update] = {"request": request, "status": status, "reply": reply}
    description = asyncio.run(engine_of(name, "http://127.0.0.1:1", None, playback(exchanges)).describe())
    assert description.on_gpu and description.nccl == ((SAME,) if status == 200 else ())


def test_the_choice_and_a_short_context_are_announced(project, monkeypatch, caplog):
    class Short(BuiltinClient):
        async def describe(self):
            return replace(await super().describe(), context=50)

    monkeypatch.setitem(pool.CLIENTS, "builtin", Short)
    with on_a_thread(project) as (url, _):
        with pool_of(project, url, **{"generator.weight_sync": "http", "data.max_prompt_tokens": 34}):
            assert not caplog.messages
        with pool_of(project, url, **{"data.max_prompt_tokens": 35}):
            assert "sequences of 50 tokens, and this run's may reach 51" in caplog.messages[0]
            assert caplog.messages[1:] == ["The servers get the weights by HTTP."]


@pytest.mark.parametrize(
    ("settings", "episodes", "expected"),
    [
        ({}, False, None),
        ({"data__max_prompt_tokens": 100}, False, 612),
        ({"data__max_prompt_tokens": 100, "eval__max_new_tokens": 600}, False, 700),
        ({"data__max_prompt_tokens": 100}, True, None),
        ({"data__max_prompt_tokens": 9000}, False, 1024),
        ({"data__max_prompt_tokens": 1, "rollout__max_new_tokens": 1}, False, 32),  # for the probe
        ({"generator__max_context_tokens": 600}, True, 600),
        ({"generator__max_context_tokens": 9000}, False, 1024),
    ],
)
def test_the_context_that_a_run_needs(settings, episodes, expected):
    assert needed_context(config_with(generator__engine="vllm", **settings), 1024, episodes=episodes) == expected


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"lora.rank": 4}, {"--max-model-len=auto", "--enable-lora"}),
        ({"lora.rank": 600, "data.max_prompt_tokens": 100}, {"--max-model-len=116"}),
    ],
)
def test_vllm_is_started_for_what_the_run_sends(project, monkeypatch, settings, flags):
    def start(fleet):
        raise InputError(" ".join(fleet.replicas[0].managed.command.words))

    monkeypatch.setattr(pool.Fleet, "start", start)
    placement = Placement("separate", servers=(DeviceAssignment(),))
    with pytest.raises(InputError) as caught:
        pool_of(project, "", placement=placement, **{"generator.engine": "vllm"}, **settings)
    assert {word for word in str(caught.value).split() if word.startswith(("--max-model", "--enable-lora"))} == flags


def test_prompts_keep_within_the_context_that_the_config_gives(tmp_path):
    project = write_project(tmp_path)
    python = {"dataset": [{"prompt": "a" * size} for size in (3, 30, 31)]}  # the chat template adds 18 tokens
    result = train(project, python=python, run__steps=1, generator__max_context_tokens=64)
    assert {len(line["prompt_ids"]) for line in rollouts(result, 1)} == {21, 48}
    with pytest.raises(InputError, match=r"generator\.max_context_tokens: 64 is now 65"):
        train(project, python=python, run__steps=2, generator__max_context_tokens=65)
    with pytest.raises(InputError, match=r"no room for a prompt in generator\.max_context_tokens"):
        train(project, "other", generator__max_context_tokens=16)


@pytest.mark.parametrize(("name", "most"), [("vllm", 4), ("sglang", 32)])
def test_stop_texts_beyond_an_engines_limit_are_applied_here(name, most):
    path = {"vllm": "/v1/completions", "sglang": "/generate"}[name]
    exchanges = recorded(name)
    greedy = [index for index, each in enumerate(exchanges) if each["request"][1] == path][1]
    replies = {each["request"][1]: each["reply"] for each in exchanges[: greedy + 2]} | {
        path: exchanges[greedy]["reply"]
    }

    def answer(request):
        if request.url.path == path:
            body = json.loads(request.content)
            assert len(body.get("sampling_params", body)["stop"]) == most
        return httpx.Response(200, json=replies[request.url.raw_path.decode()])

    async def ask(client):
        client._model, client._settings = "policy", {}
        stop = (*(f"never {number}" for number in range(most)), "ari")
        return await client.generate(Request(Tokens([504]), 2, 0, Sampling(3, temperature=0.0, stop=stop)))

    samples = asyncio.run(ask(engine_of(name, "http://127.0.0.1:1", None, httpx.MockTransport(answer))))
    assert [(sample.ids, sample.finish_reason) for sample in samples] == [([7042], "stop")] * 2


def save_multimodal(folder):
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 48}
    text = tiny_model("qwen3_5_text", head_dim=32, layer_types=["full_attention"] * 2).config
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("engine", "model", "targets", "reason"),
    [
        ("vllm", "llama", None, None),
        ("sglang", "llama", None, None),
        ("vllm", "llama", ["q_proj", "up_proj"], None),
        ("sglang", "llama", ["self_attn.q_proj", "v_proj", "gate_proj"], None),
        ("sglang", "llama", ["q_proj", "k_proj"], "k_proj without v_proj"),
        ("sglang", "llama", ["q_proj", "0.self_attn.v_proj"], "q_proj without v_proj"),
        ("sglang", "llama", ["up_proj"], "up_proj without gate_proj"),
        ("vllm", "gpt_neox", None, "attention.dense"),
        ("vllm", "mixtral", None, "mlp.experts"),
        ("vllm", "mixtral", ["q_proj", "v_proj"], None),
        ("vllm", "multimodal", ["q_proj", "v_proj"], "multimodal"),
    ],
)
def test_an_adapter_travels_alone_only_where_it_fits(tmp_path, caplog, engine, model, targets, reason):
    save_multimodal(tmp_path) if model == "multimodal" else save_tiny_model(tmp_path, model)
    config = config_with(model__name=tmp_path, generator__engine=engine, lora__rank=4, lora__target_modules=targets)
    trained = lora.add_adapters(loading.load_model(config.model), lora.peft_config(config.lora), 0)
    for given in (trained, None):  # the trainer and `tandem serve` must agree
        caplog.clear()
        served = as_served(config, given)
        words = engine_command(served, GPU, "127.0.0.1", 1).words
        assert (served.lora is None) == ("--enable-lora" not in words) == bool(reason)
        assert not reason or reason in caplog.text
        assert not any("self_attn" in word for word in words)
