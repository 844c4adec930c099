"""Loading, publishing, saving and resuming, with no rank holding the whole model."""

import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tandem.config.model import ModelConfig
from tandem.errors import InputError, TandemError
from tandem.model import lora
from tandem.model.base import with_adapters
from tandem.model.build import trial_model
from tandem.model.loading import load_model
from tandem.model.reference import frozen_copy
from tandem.model.sharding.lazy import load_lazily
from tandem.model.sharding.placeholders import weights_of
from tandem.model.sharding.weights import local
from tandem.ranks import commands
from tandem.trainer import export
from tandem.types import flatten
from tests.model import checkpoints
from tests.model.test_checkpoints import reloaded
from tests.ranks.pool import flat, learner_of, on_every_rank
from tests.ranks.test_gradients import FIVE_PROMPTS, layout_name
from tests.support import padded_logprobs, random_trees, save_tiny_model, tiny_model, tiny_tokenizer, updates

pytestmark = pytest.mark.slow


def train(learner, steps):
    for step in steps:
        updates(learner, random_trees(step, FIVE_PROMPTS))


def trained(folder, layout=None, steps=(0,), **settings):
    learner = learner_of(folder, layout, **settings)
    learner.begin_training(10)
    train(learner, steps)
    return learner


def assert_computes_the_same(model, learner):
    groups = random_trees(9, [(5, [9, 4])])
    own = torch.tensor([value for row in learner.logprobs(groups, 1.0).values() for value in row])
    assert (torch.cat(padded_logprobs(model, groups, 1.0)) - own).abs().max() < 1e-4


def bytes_held(worker):
    optimizer = worker.optimizer
    moments = [value for state in optimizer.adamw.state.values() for value in state.values() if value.ndim]
    weights = [local(weight) for policy in worker.models.values() for weight in policy.model.parameters()]
    return sum(tensor.untyped_storage().nbytes() for tensor in (*weights, *optimizer.gradients.values(), *moments))


@pytest.mark.parametrize("layout", [{"shard": 4}, {"shard": 2, "tensor": 2}], ids=layout_name)
def test_each_of_four_ranks_holds_a_quarter(ranks, tied, layout):
    (whole,) = on_every_rank(trained(tied, algorithm__beta=0.0), weight_bytes)
    with ranks(4):
        learner = learner_of(tied, layout, algorithm__beta=0.1)
        learner.begin_training(1)
        groups = random_trees(0, FIVE_PROMPTS)
        learner.add_logprobs("reference", groups)
        updates(learner, groups)
        assert max(on_every_rank(learner, bytes_held)) < 5 * whole * 0.27


def weight_bytes(worker):
    return sum(weight.nbytes for weight in worker.policy.model.parameters())


@pytest.mark.parametrize("adapters", [{}, {"lora__rank": 2}], ids=["full", "lora"])
def test_a_checkpoint_loads_under_other_layouts_and_resumes_its_own_to_the_bit(ranks, tied, tmp_path, adapters):
    def resumed(layout):
        learner = trained(tied, layout, steps=(), **adapters)
        learner.load_state(tmp_path, 2)
        return learner

    with ranks(2):
        learner = trained(tied, {"shard": 2}, (0, 1), **adapters)
        learner.save_state(tmp_path)
        saved = {kind: flat(learner, kind) for kind in ("weight", "exp_avg", "exp_avg_sq")}
    for layout in ({}, {"shard": 3}, {"replicas": 3}, {"shard": 2, "tensor": 2}):
        with ranks(max(2, math.prod(layout.values()))):
            learner = resumed(layout)
            assert all(torch.equal(flat(learner, kind), values) for kind, values in saved.items())
    with ranks(4):
        layout = {"shard": 2, "tensor": 2}
        straight = trained(tied, layout, (0, 1), **adapters)
        straight.save_state(tmp_path)
        again, learner = trained(tied, layout, (0, 1, 2), **adapters), resumed(layout)
        train(learner, [2])
        assert torch.equal(flat(learner), flat(again)) and not torch.equal(flat(learner), flat(straight))


def test_a_checkpoint_of_another_model_is_refused_and_the_ranks_go_on(ranks, tied, tmp_path):
    trained(tied, lora__rank=2).save_state(tmp_path)
    with ranks(2):
        learner = trained(tied, {"shard": 2}, lora__rank=3)
        with pytest.raises(TandemError, match=r"holds no weight\..*lora_A"):
            learner.load_state(tmp_path, 1)
        train(learner, [1])


@pytest.mark.parametrize("adapters", [{}, {"lora__rank": 2}], ids=["full", "lora"])
def test_a_saved_model_is_an_ordinary_folder(ranks, tied, tmp_path, monkeypatch, adapters):
    monkeypatch.setattr(export, "FILE_BYTES", 50_000)
    with ranks(4):
        learner = trained(tied, {"shard": 2, "tensor": 2}, (0, 1), **adapters)
        learner.release_memory()
        learner.save_model(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.config.architectures == ["Qwen3ForCausalLM"] and len(list(tmp_path.glob("*.safetensors"))) > 2
        assert_computes_the_same(model, learner)

        merged = dict(learner.weights("merged"))
        assert [(name, weight.shape) for name, weight in merged.items()] == [*learner.weight_shapes("merged").items()]
        assert merged.keys() == load_file(tied / "model.safetensors").keys()
        assert all(torch.equal(weight, model.get_parameter(name)) for name, weight in merged.items())
        if adapters:
            learner.save_adapter(tmp_path / "adapter")
            base = transformers.AutoModelForCausalLM.from_pretrained(tied)
            assert_computes_the_same(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), learner)


@pytest.mark.parametrize(
    ("start", "layout", "adapters"),
    [
        (checkpoints.fp8, {"tensor": 2}, {"lora__rank": 2}),
        (checkpoints.fp8, {"shard": 2}, {}),
        (checkpoints.mxfp4, {"shard": 2}, {"lora__rank": 2}),
        (checkpoints.multimodal, {"shard": 2}, {"lora__rank": 2}),
    ],
)
def test_a_published_checkpoint_is_trained_and_saved_over_ranks(ranks, tmp_path, start, layout, adapters):
    folder = start(tmp_path / "start")
    with ranks(2):
        learner = trained(folder, layout, **adapters)
        learner.save_model(tmp_path / "out")
        assert_computes_the_same(reloaded(tmp_path / "out"), learner)
        if adapters:
            learner.save_adapter(tmp_path / "adapter")
            assert_computes_the_same(reloaded(tmp_path / "adapter"), learner)
            assert not list(tmp_path.glob("base-*"))


def test_experts_are_published_as_their_checkpoint_has_them(ranks, tmp_path):
    saved = load_file(save_tiny_model(tmp_path, "mixtral", num_local_experts=11) / "model.safetensors")
    assert "model.layers.1.block_sparse_moe.experts.10.w3.weight" in saved
    with ranks(2):
        merged = dict(learner_of(tmp_path, {"shard": 2}).weights("merged"))
    assert merged.keys() == saved.keys() and all(torch.equal(merged[name], saved[name]) for name in saved)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["lm_head"]},
    ],
    ids=["embedding", "head", "dora"],
)
def test_merging_leaves_the_model_alone_and_unties_what_differs(tmp_path, options):
    model = lora.add_adapters(tiny_model(tie_word_embeddings=True), peft.LoraConfig(**options), 0)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.1)
    groups = random_trees(0, [(5, [9])])
    (before,) = padded_logprobs(model, groups, 1.0)
    export.save_model(model, tiny_tokenizer(), tmp_path)
    export.save_adapter(model, tmp_path / "adapter", weights_of(model))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapted = peft.PeftModel.from_pretrained(tiny_model(tie_word_embeddings=True), tmp_path / "adapter")
    assert not merged.config.tie_word_embeddings and torch.equal(padded_logprobs(model, groups, 1.0)[0], before)
    assert all((padded_logprobs(other, groups, 1.0)[0] - before).abs().max() < 1e-4 for other in (merged, adapted))


@pytest.mark.parametrize("resized", [False, True])
def test_an_adapter_has_the_embeddings_only_if_they_were_resized(tied, tmp_path, resized):
    model = load_model(ModelConfig(name=tied))
    model.resize_token_embeddings(59 + resized, mean_resizing=False)
    learner_of(tied, model=model, lora__rank=2).save_adapter(tmp_path)
    assert any("embed_tokens" in name for name in load_file(tmp_path / "adapter_model.safetensors")) == resized


def in_several_files(folder, model, weights):
    (folder / "model.safetensors").unlink()
    model.bfloat16().save_pretrained(folder, max_shard_size="20KB")


def pickled(folder, model, weights):
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")


def rewritten(change):
    return lambda folder, model, weights: save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


EMBEDDING = "model.embed_tokens.weight"
FORMS = {
    "bfloat16 in several files": in_several_files,
    "pickled": pickled,
    "head stored too": rewritten(lambda weights: weights | {"lm_head.weight": weights[EMBEDDING].clone()}),
    "head differs": rewritten(lambda weights: weights | {"lm_head.weight": weights[EMBEDDING] + 1}),
    "head alone": rewritten(lambda weights: {"lm_head.weight": weights.pop(EMBEDDING)} | weights),
    "no prefix": rewritten(lambda weights: {name.removeprefix("model."): value for name, value in weights.items()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_lazy_model_reads_what_transformers_would_load(tmp_path, form):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    FORMS[form](tmp_path, tiny_model(tie_word_embeddings=True), weights)
    lazy, whole = (load(ModelConfig(name=tmp_path)) for load in (load_lazily, load_model))
    assert all(weight.untyped_storage().nbytes() == 4 for weight in lazy.parameters())
    read = weights_of(frozen_copy(lazy))
    assert dict(lazy.named_parameters()).keys() == dict(whole.named_parameters()).keys()
    assert all(torch.equal(read(name).float(), weight) for name, weight in whole.named_parameters())
    assert all(torch.equal(lazy.get_buffer(name), buffer) for name, buffer in whole.named_buffers())


def test_the_start_up_check_reads_one_layer(tied):
    model, names = load_lazily(ModelConfig(name=tied)), []
    trial_model(model, lambda name: names.append(name) or weights_of(model)(name))
    assert {name.split(".")[2] for name in names if ".layers." in name} == {"0"}


def ready_models(folder, kind):
    """As a script makes them on each rank, and with no seed."""
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    if kind == "lazy":
        model = with_adapters(load_lazily(ModelConfig(name=folder)), adapters, 0)
    else:
        torch.manual_seed(torch.distributed.get_rank())
        model = load_model(ModelConfig(name=folder))
        model = peft.get_peft_model(model, adapters) if kind == "peft" else model
    return model, frozen_copy(model)


@pytest.mark.parametrize("kind", ["plain", "peft", "lazy"])
def test_a_scripts_own_model_is_trained_in_place_and_serves_a_second_learner(ranks, tied, tmp_path, kind):
    layout, groups = {"shard": 2, "tensor": 2}, random_trees(0, FIVE_PROMPTS)
    with ranks(4, ready_models, str(tied), kind, sessions=2) as models:
        start = learner_of(tied, None, ready_models(tied, kind)[0]).logprobs(groups, 0.8)
        first = learner_of(tied, layout, *models, algorithm__beta=0.1)
        first.begin_training(1)
        for _ in range(2):
            first.add_logprobs("reference", groups)
            updates(first, groups)
        assert {sample: sample.logprobs["reference"] for sample in flatten(groups)} == start
        after = first.logprobs(groups, 0.8)
        commands.dismiss()
        with pytest.raises(TandemError, match="dismissed"):
            first.logprobs(groups, 0.8)

        with pytest.raises(InputError, match="already divided in another layout"):
            learner_of(tied, {"shard": 4}, *models)
        second = learner_of(tied, layout, *models)
        assert second.logprobs(groups, 0.8) == after != start
        second.save_model(tmp_path)
        assert_computes_the_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), second)
