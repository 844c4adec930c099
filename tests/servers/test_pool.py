"""Runs against servers that misbehave, or that differ from the trainer."""

import asyncio
import gc
import re
from contextlib import closing
from datetime import timedelta

import peft
import pytest
import torch

import tandem
from tandem.errors import Diverged, InputError, TandemError
from tandem.servers import fleet, pool
from tandem.servers.clients import connection
from tandem.servers.clients.base import Description, Version
from tandem.servers.clients.builtin import BuiltinClient
from tandem.servers.standalone import tandem_transfer
from tandem.servers.weights import broadcast, choice
from tandem.servers.weights import weights as buckets
from tandem.system import network
from tandem.trainer.learner import Learner
from tandem.turns import tree_of
from tandem.types import DeviceAssignment, Placement, Request, Sampling, ServersLost, Tokens
from tests.servers.servers import on_a_thread
from tests.support import generate, padded_logprobs, steps, tiny_model, tiny_tokenizer, train, weights, write_project

pytestmark = pytest.mark.slow

REQUEST = Request(Tokens([5, 6, 7]), 2, 0, Sampling(6))


def pool_of(project, url, model=None, placement=None, **overrides):
    config = tandem.load_config(project, {"model.kernels": "exact", "model.dtype": "float32"} | overrides)
    learner = Learner(config, tiny_tokenizer(), model)
    return closing(pool.ServerPool(config, placement or Placement("attached", urls=(url,)), learner, project.parent))


def from_version(worker, number, monkeypatch, replacement):
    """From then on the server takes `replacement(name, weight)` for each weight, or keeps its own for None."""
    load = worker._model.load

    def faulty(pairs):
        is_due = int(worker._incoming.rpartition("-")[2]) >= number
        pairs = [(name, replacement(name, weight) if is_due else weight) for name, weight in pairs]
        load([(name, weight) for name, weight in pairs if weight is not None])

    monkeypatch.setattr(worker._model, "load", faulty)


@pytest.mark.parametrize(
    ("kernels", "lr", "kept", "evidence"),
    [
        ("exact", 1e-7, "", "answers as it did before"),
        ("exact", 1e-6, "layers.1.mlp.up_proj", "the limit is 0"),
        ("stock", 1e-6, "", "answers as it did before"),  # far within the limit
        ("stock", 1e-2, "layers.1.mlp.up_proj", "the limit is 0.001"),
    ],
)
def test_the_probe_finds_weights_that_did_not_arrive(project, monkeypatch, kernels, lr, kept, evidence):
    settings = {"model__kernels": kernels, "optimizer__lr": lr}
    with on_a_thread(project, **{"model.kernels": kernels}) as (url, worker):
        assert len(steps(train(project, "sound", generator__urls=[url], **settings))) == 3
        from_version(worker, 2, monkeypatch, lambda name, weight: None if kept in name else weight)
        with pytest.raises(TandemError, match=f"Weight version 2 did not arrive.*{url}.*{evidence}"):
            train(project, generator__urls=[url], **settings)


def test_weights_that_do_not_change_are_not_taken_for_stale(project):
    with on_a_thread(project, **{"model.kernels": "stock"}) as (url, _):
        assert len(steps(train(project, generator__urls=[url], model__kernels="stock", optimizer__lr=0.0))) == 3


@pytest.mark.parametrize(("kernels", "context"), [("exact", 16), ("stock", 6)])
def test_the_probe_fits_a_tiny_context(tmp_path, kernels, context):
    project, settings = write_project(tmp_path, max_position_embeddings=context), {"model.kernels": kernels}
    with on_a_thread(project, **settings) as (url, _), pool_of(project, url, **settings) as generator:
        assert generator.publish(0)["logprob_gap/probe"] < 1e-4


def test_a_server_whose_model_has_diverged_says_so_by_the_type_of_its_error(project):
    with on_a_thread(project) as (url, worker), pool_of(project, url) as generator:
        generator.publish(0)
        worker._model.policy.model.model.norm.weight.data.fill_(float("nan"))
        with pytest.raises(Diverged, match=url):
            generator.run(generator.generate(REQUEST))


@pytest.mark.parametrize("asked", ["auto", "broadcast"])
def test_a_first_broadcast_that_hangs_is_given_up_for_http_or_else_the_fix_is_named(project, monkeypatch, asked):
    for module in (broadcast, tandem_transfer):
        monkeypatch.setattr(module, "JOIN_TIMEOUT", timedelta(seconds=3))
    monkeypatch.setattr(tandem_transfer, "try_broadcast", lambda *_: None)  # the server never receives the number
    choose_way = choice.choose_way
    monkeypatch.setattr(  # as between GPUs
        choice, "choose_way", lambda config, *rest: ("gloo", None) if not tried else choose_way(config, *rest)
    )
    tried = False
    with on_a_thread(project) as (url, _), pool_of(project, url, **{"generator.weight_sync": asked}) as generator:
        tried = True
        if asked == "auto":
            assert generator.publish(0) == {"logprob_gap/probe": 0, "servers": 1}
            assert isinstance(generator.transport, buckets.Upload)
        else:
            with pytest.raises(TandemError, match=r"did not join the trainer.s group.*generator\.weight_sync"):
                generator.publish(0)


def test_another_trainers_weights_stop_the_run(project):
    with on_a_thread(project) as (url, _), pool_of(project, url) as ours, pool_of(project, url) as theirs:
        ours.publish(4)
        assert [sample.weight_version for sample in generate(ours, [REQUEST])[0]] == [4, 4]
        theirs.publish(4)
        with pytest.raises(TandemError, match="another trainer") as caught:
            generate(ours, [REQUEST])
        assert not isinstance(caught.value, ServersLost)


def test_a_server_that_was_restarted_by_others_gets_the_weights_again(project):
    with on_a_thread(project) as (url, worker):

        class Restart(tandem.Callback):
            def on_step(self, state, metrics, groups):
                worker._model.load(tiny_model().named_parameters())
                worker.version = worker._receiver = None

        options = {"generator__weight_sync": "broadcast", "python": {"callbacks": [Restart()]}, "run__steps": 5}
        result = train(project, generator__urls=[url], **options)
    assert weights(result) == weights(train(project, "alone", run__steps=5))


def test_a_server_that_is_healthy_but_never_answers_meets_the_deadline(project, monkeypatch):
    with on_a_thread(project) as (url, worker), pool_of(project, url) as generator:
        generator.publish(0)
        generator.fleet.replicas[0].client.connection.timeout = 0.5
        monkeypatch.setattr(worker._driver, "_post", lambda task: None)
        with pytest.raises(ServersLost, match=f"{url} did not answer /generate within 0.5 s"):
            generate(generator, [REQUEST])


def test_a_failure_leaves_no_request_unawaited(project, monkeypatch, recwarn):
    with on_a_thread(project) as (url, _), pool_of(project, url) as generator:
        (replica,) = generator.fleet.replicas
        run = replica.run

        async def fails_before_it_begins(work):
            failing = asyncio.create_task(replica.fail("broke"))
            return (await run(work), await failing)[0]

        monkeypatch.setattr(replica, "run", fails_before_it_begins)
        with pytest.raises(ServersLost):
            generate(generator, [REQUEST])
    gc.collect()
    assert not [warning for warning in recwarn if "never awaited" in str(warning.message)]


@pytest.mark.parametrize("transport", ["disk", "broadcast"])
def test_lora_sends_the_adapters_alone(project, monkeypatch, transport):
    sent = set()
    with on_a_thread(project, **{"lora.rank": 4}) as (url, worker):
        from_version(worker, 0, monkeypatch, lambda name, weight: sent.add(name) or weight)
        result = train(project, generator__urls=[url], generator__weight_sync=transport, lora__rank=4)
    assert sent and all("lora_" in name for name in sent)
    assert weights(result) == weights(train(project, "alone", lora__rank=4))


def test_a_model_with_adapters_of_its_own_is_sent_merged_and_left_as_it_is(project):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    with on_a_thread(project) as (url, _), pool_of(project, url, model) as generator:
        generator.publish(0)
        group = tree_of(generate(generator, [REQUEST])[0])
    for sample, expected in zip(group, padded_logprobs(model, [group], 1.0), strict=True):
        assert (torch.tensor(sample.logprobs["sampler"]) - expected).abs().max() < 1e-4
    assert all(torch.equal(weight, before[name]) for name, weight in model.named_parameters())


def test_a_model_that_cannot_be_packed(tmp_path):
    project = write_project(tmp_path, "mamba", state_size=4)
    with on_a_thread(project) as (url, worker):
        assert not worker._model.policy.backend.packed
        assert weights(train(project, generator__urls=[url], run__steps=2)) == weights(
            train(project, "alone", run__steps=2)
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lora__rank": 4}, "does not run the trainer's model: .*lora_A.* is absent there"),
        ({"model__kernels": "stock"}, "are exact, float32, not stock, float32"),
        ({"generator__engine": "sglang"}, "Does it run SGLang"),
    ],
)
def test_a_server_that_differs_is_refused(project, overrides, message):
    with on_a_thread(project) as (url, _), pytest.raises(TandemError, match=message):
        train(project, generator__urls=[url], **overrides)


def test_a_wrong_token_or_port_is_named(project, monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", "wrong")
    with on_a_thread(project, "right") as (url, _), pytest.raises(TandemError, match="refused the token"):
        train(project, generator__urls=[url])
    monkeypatch.setattr(fleet, "ATTACH_SECONDS", 0.3)
    with network.listen(network.LOOPBACK) as silent:
        url = f"http://{network.LOOPBACK}:{silent.getsockname()[1]}"
        with pytest.raises(TandemError, match=f"{url} was not ready"):
            train(project, generator__urls=[url])


def test_a_server_on_the_trainers_gpu_sleeps_and_then_gets_the_weights(project, monkeypatch):
    calls = []

    class Forgetful(BuiltinClient):
        """The built-in server in the place of vLLM, which gives up its weights when it sleeps."""

        async def sleep(self):
            calls.append("sleep")
            worker._model.load((name, torch.zeros(shape)) for name, shape in worker._model.shapes.items())

        async def wake(self):
            calls.append("wake")

        async def load_folder(self, folder):
            calls.append("load")
            await super().load_folder(folder)

    def sampled():
        return [(sample.ids, sample.logprobs) for sample in generate(generator, [REQUEST])[0]]

    monkeypatch.setitem(pool.CLIENTS, "vllm", Forgetful)
    shared = Placement("shared", DeviceAssignment(("0",)), (DeviceAssignment(("0",)),))
    with on_a_thread(project) as (url, worker):
        monkeypatch.setattr(pool.ServerPool, "_managed_servers", lambda self, placement: [url])
        with pool_of(project, url, placement=shared, **{"generator.engine": "vllm"}) as generator:
            generator.publish(0)
            before = sampled()
            generator.sleep()
            assert not any(weight.any() for weight in worker._model.policy.model.parameters())
            generator.publish(1)
            assert sampled() == before
            assert not generator.overlaps and calls == ["load", "sleep", "wake", "load"]


def test_an_adapter_is_not_put_on_weights_that_an_earlier_run_replaced(project, monkeypatch):
    class TakesAdapters(BuiltinClient):
        async def describe(self):
            return Description(takes_adapters=True)

    monkeypatch.setitem(pool.CLIENTS, "sglang", TakesAdapters)
    with on_a_thread(project) as (url, worker):
        for held, is_adapter in ((None, True), (Version(3, "a", is_adapter=True), True), (Version(3, "a"), False)):
            worker.version = held and str(held)
            settings = {"generator.engine": "sglang", "generator.weight_sync": "disk", "lora.rank": 4}
            with pool_of(project, url, **settings) as generator:
                assert generator.transport.is_adapter == is_adapter


@pytest.mark.parametrize("setting", [{"rollout.temperature": 0.98}, {"rollout.top_p": 0.99}])
def test_log_probabilities_with_another_meaning_are_refused(project, monkeypatch, setting):
    class Untempered(BuiltinClient):
        async def generate(self, request):
            samples = await super().generate(Request(request.context, 1, 0, Sampling(8)))
            if request.sampling.top_k:
                samples[0].logprobs = [-0.69] * len(samples[0].ids)  # as if renormalised
            return samples

    with on_a_thread(project) as (url, _):
        monkeypatch.setitem(pool.CLIENTS, "sglang", BuiltinClient)
        with pool_of(project, url, **{"generator.engine": "sglang"}, **setting) as generator:
            generator.publish(0)
        monkeypatch.setitem(pool.CLIENTS, "sglang", Untempered)
        with (
            pool_of(project, url, **{"generator.engine": "sglang"}, **setting) as generator,
            pytest.raises(InputError, match=re.escape("not those after the temperature")),
        ):
            generator.publish(0)


def test_it_works_inside_a_notebooks_event_loop_and_in_buckets(project, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
    sizes, upload = [], BuiltinClient.upload
    monkeypatch.setattr(connection, "PIECE_BYTES", 1000)
    monkeypatch.setattr(BuiltinClient, "upload", lambda engine, body: sizes.append(len(body)) or upload(engine, body))

    async def cell():
        with on_a_thread(project) as (url, _), pool_of(project, url) as generator:
            return generator.publish(0)

    assert asyncio.run(cell())["logprob_gap/probe"] == 0
    assert len(sizes) > 5 and max(sizes) < 21_000
