"""What is loaded is the checkpoint, and what is saved is the trained model for plain transformers and peft."""

import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tandem.config.model import LoraConfig, ModelConfig
from tandem.errors import InputError
from tandem.kernels.compact import stored
from tandem.kernels.quantized import Quantized
from tandem.model import loading, lora
from tandem.model.base import with_lora
from tandem.model.build import whole_model
from tandem.model.policy import Policy
from tandem.model.quantization import quantize
from tandem.model.selfcheck import choose_backend
from tandem.model.sharding.lazy import load_lazily
from tandem.model.sharding.placeholders import weights_of
from tandem.run.export import export_checkpoint
from tandem.trainer import export
from tandem.trainer.learner import Learner
from tandem.turns import tree_of
from tests.model import checkpoints
from tests.model.checkpoints import edit_json, read_json
from tests.model.test_adapter_folders import IDS, save_adapter
from tests.servers.servers import on_a_thread
from tests.servers.test_pool import REQUEST, pool_of
from tests.support import (
    generate,
    gradient_of,
    padded_logprobs,
    random_trees,
    save_tiny_model,
    slow,
    tiny_model,
    tiny_tokenizer,
    train,
)

TREES = random_trees(0, [(5, [9, 4])])
LORA = {"lora__rank": 2}
NF4 = LORA | {"model__quantize": "nf4"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FP8_EXPERTS = partial(checkpoints.fp8, model_type="qwen3_moe", **EXPERTS)
plain = partial(save_tiny_model, **checkpoints.WIDE)


def adapter_on_plain(folder, **options):
    save_adapter(plain(folder.parent / "plain"), folder, **options)
    return folder


def reloaded(folder):
    """In the class that the model names, or an adapter on the base that it names."""
    if (folder / "adapter_config.json").exists():
        settings = peft.PeftConfig.from_pretrained(folder)
        return peft.PeftModel.from_pretrained(reloaded(Path(settings.base_model_name_or_path)), folder)
    kind = getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    is_mxfp4 = "mxfp4" in (folder / "config.json").read_text()
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


def assert_same_logits(one, other):
    torch.testing.assert_close(one.eval()(input_ids=IDS).logits, other.eval()(input_ids=IDS).logits, atol=1e-4, rtol=0)


def as_if_trained(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize(
    ("start", "settings"),
    [
        pytest.param(plain, {}, id="full"),
        pytest.param(plain, LORA, id="lora"),
        pytest.param(plain, NF4, id="nf4"),
        pytest.param(adapter_on_plain, LORA, id="from an adapter"),
        pytest.param(checkpoints.without_end_of_turn, LORA, id="a base model on chats"),
        pytest.param(checkpoints.multimodal, LORA, id="multimodal"),
        slow(adapter_on_plain, NF4),
        slow(partial(adapter_on_plain, use_dora=True, modules_to_save=["lm_head"]), LORA),
        slow(checkpoints.without_end_of_turn, {}),
        slow(checkpoints.multimodal, {}),
        slow(checkpoints.fp8, LORA),
        slow(checkpoints.fp8, {}),
        slow(checkpoints.mxfp4, LORA),
    ],
)
def test_all_that_a_run_saves_has_the_trainers_logprobs_and_stop_tokens(project, monkeypatch, start, settings):
    folder, trained, save = project.parent, {}, Learner.save_model

    def save_and_record(learner, target, *more):
        logprobs = torch.tensor([value for row in learner.logprobs(TREES, 1.0).values() for value in row])
        trained["best" if "best" in target.name else "last"] = logprobs, learner.stops.token_ids
        save(learner, target, *more)

    monkeypatch.setattr(Learner, "save_model", save_and_record)
    monkeypatch.chdir(folder)
    name = start(folder / "start").name
    run = train(project, python={"eval_dataset": ["a"]}, model__name=name, run__steps=2, **settings).run_dir
    monkeypatch.chdir("/")
    saved = {run / "model": "last", run / "best": "best", folder / "exported": "last"}
    export_checkpoint(run, folder / "exported", None, "float32", as_adapter=False)
    if settings:
        saved |= {run / "adapter": "last", run / "best/adapter": "best", folder / "exported-adapter": "last"}
        export_checkpoint(run, folder / "exported-adapter", None, "float32", as_adapter=True)

    before = torch.cat(padded_logprobs(loading.load_model(ModelConfig(name=folder / "start")), TREES, 1.0))
    assert (trained["last"][0] - before).abs().max() > 0.01 and 2 in trained["last"][1]
    for path, step in saved.items():
        logprobs, stops = trained[step]
        for model in (reloaded(path), loading.load_model(ModelConfig(name=path))):
            torch.testing.assert_close(torch.cat(padded_logprobs(model, TREES, 1.0)), logprobs, atol=1e-4, rtol=0)
        ends = transformers.GenerationConfig.from_pretrained(path).eos_token_id
        assert {*ends} == stops if isinstance(ends, list) else {ends} == stops
        assert loading.stop_token_ids(model, loading.load_tokenizer(ModelConfig(name=path))) == stops


@pytest.mark.slow
def test_a_server_gets_a_scripts_multimodal_model_without_its_tower(project):
    start = checkpoints.multimodal(project.parent / "tiny")
    model = as_if_trained(reloaded(start))
    with on_a_thread(project) as (url, _), pool_of(project, url, model) as generator:
        generator.publish(0)
        tree = tree_of(generate(generator, [REQUEST])[0])
    for row, expected in zip(tree, padded_logprobs(model, [tree], 1.0), strict=True):
        assert (torch.tensor(row.logprobs["sampler"]) - expected).abs().max() < 1e-4


def test_a_multimodal_model_is_saved_with_its_class_and_all_its_tensors(tmp_path):
    start = checkpoints.multimodal(tmp_path / "start")
    model = loading.prepare(with_lora(loading.load_model(ModelConfig(name=start)), LoraConfig(rank=2), 0))
    export.save_model(as_if_trained(model), loading.load_tokenizer(ModelConfig(name=start)), tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (start, tmp_path / "out"))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert all(".language_model.layers." in name for name in changed)
    assert all(name in changed for name in before if ".experts." in name)
    for name in ("config.json", "preprocessor_config.json"):
        assert read_json(tmp_path / "out" / name) == read_json(start / name)


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_fits_a_multimodal_checkpoint_whichever_class_it_was_made_on(tmp_path, kind):
    start = checkpoints.multimodal(tmp_path / "start")
    settings = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = as_if_trained(peft.get_peft_model(getattr(transformers, kind).from_pretrained(start), settings))
    model.save_pretrained(tmp_path / "theirs")
    assert_same_logits(loading.load_model(ModelConfig(name=tmp_path / "theirs")), model)
    export.save_adapter(model, tmp_path / "ours", weights_of(model))
    assert_same_logits(reloaded(tmp_path / "ours"), model)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours"), model)
    assert_same_logits(loading.load_model(ModelConfig(name=tmp_path / "ours")), model)
    if kind == "AutoModelForImageTextToText":
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(start), tmp_path / "ours")


@pytest.mark.parametrize(
    ("start", "decoder"),
    [
        (checkpoints.fp8, transformers.FineGrainedFP8Config),
        (partial(checkpoints.fp8, block=None), transformers.FineGrainedFP8Config),
        (FP8_EXPERTS, transformers.FineGrainedFP8Config),
        (checkpoints.mxfp4, transformers.Mxfp4Config),
    ],
    ids=["fp8", "one scale", "fp8 experts", "mxfp4"],
)
def test_a_quantized_checkpoint_has_the_values_that_transformers_decodes(tmp_path, start, decoder):
    config = ModelConfig(name=start(tmp_path))
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = load(tmp_path, dtype=torch.float32, quantization_config=decoder(dequantize=True))
    for read in (weights_of(loading.load_model(config)), weights_of(load_lazily(config))):
        assert all(torch.equal(read(name).float(), weight) for name, weight in expected.named_parameters())


@pytest.mark.parametrize("start", [FP8_EXPERTS, checkpoints.mxfp4], ids=["fp8", "mxfp4"])
def test_a_frozen_quantized_base_stays_in_its_own_bits_and_computes_as_decoded(tmp_path, start):
    config = ModelConfig(name=start(tmp_path))
    policies = []
    for load in (load_lazily, loading.load_model):
        model = with_lora(load(config), LoraConfig(rank=2), 0)
        torch.manual_seed(0)
        model = as_if_trained(whole_model(model))
        policies.append(Policy(model, choose_backend(model, config)))
    logprobs = [policy.logprobs(TREES, 1.0) for policy in policies]
    torch.autograd.backward([values.sum() for values in logprobs])
    assert torch.equal(*logprobs) and torch.equal(*(gradient_of(policy.model) for policy in policies))
    stacks = [weight for weight in policies[0].model.parameters() if weight.ndim == 3]
    assert stacks and all(isinstance(stored(weight), Quantized) for weight in stacks)


def test_the_last_fp8_block_of_a_row_may_be_short(tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    saved = load_file(checkpoints.fp8(tmp_path, block=(64, 64)) / "model.safetensors")
    weight = loading.load_model(ModelConfig(name=tmp_path)).get_parameter(name)
    assert torch.equal(weight, saved[name].float() * saved[f"{name}_scale_inv"][0, [0] * 64 + [1] * 32])


def test_saved_files_keep_the_form_that_older_readers_need(tmp_path):
    start, out = save_tiny_model(tmp_path / "start"), tmp_path / "out"
    edit_json(start / "config.json", ["rope_parameters", "dtype"], rope_theta=1e5, torch_dtype="bfloat16")
    older = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<s>"], "chat_template": "old"}
    edit_json(start / "tokenizer_config.json", **older)
    (start / "special_tokens_map.json").write_text('{"pad_token": "<pad>"}')
    (start / "tokenizer.json").write_text((start / "tokenizer.json").read_text().replace("\n", ""))
    model, tokenizer = (load(ModelConfig(name=start)) for load in (loading.load_model, loading.load_tokenizer))
    tokenizer.pad_token, tokenizer.chat_template = "</s>", "new"
    export.save_model(model, tokenizer, out)
    assert read_json(out / "config.json") == read_json(start / "config.json") | dict.fromkeys(
        ["dtype", "torch_dtype"], "float32"
    )
    changes = {"pad_token": "</s>", "chat_template": "new"}
    assert read_json(out / "tokenizer_config.json") == read_json(start / "tokenizer_config.json") | changes
    assert read_json(out / "special_tokens_map.json") == {"pad_token": "</s>"}
    assert (out / "tokenizer.json").read_bytes() == (start / "tokenizer.json").read_bytes()

    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4}
    export.save_model(model, tokenizer, out)
    config, settings = read_json(out / "config.json"), read_json(out / "tokenizer_config.json")
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["vocab_size"]) == (5e4, 2.0, len(tokenizer))
    assert reloaded(out).config.rope_parameters == model.config.rope_parameters
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    assert transformers.AutoTokenizer.from_pretrained(out).encode("a<new>") == tokenizer.encode("a<new>")


def test_a_saved_model_is_replaced_only_by_a_whole_one(tmp_path, monkeypatch):
    model, out = loading.load_model(ModelConfig(name=save_tiny_model(tmp_path / "start"))), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(export, "FILE_BYTES", 10_000)
        export.save_model(model, tiny_tokenizer(), out)
    (out / "notes.txt").write_text("mine")
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    assert "model.safetensors.index.json" in before

    def full_disk(name):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        export.save_model(model, tiny_tokenizer(), out, full_disk, dtype=torch.bfloat16)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    export.save_model(model, tiny_tokenizer(), out)
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"] and (out / "notes.txt").exists()


def test_a_config_with_an_infinite_value_is_saved(tmp_path):
    start = save_tiny_model(tmp_path / "start", "mamba2", num_heads=6, head_dim=16, n_groups=1, state_size=16)
    export.save_model(loading.load_model(ModelConfig(name=start)), tiny_tokenizer(), tmp_path / "out")
    assert read_json(tmp_path / "out/config.json") == read_json(start / "config.json")
    assert "Infinity" in (start / "config.json").read_text()


def test_an_adapter_names_the_revision_that_a_script_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    for seed, letter in enumerate("abc"):
        save_tiny_model(repository / "snapshots" / (letter * 40), seed=seed)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c" * 40)
    model = transformers.AutoModelForCausalLM.from_pretrained("someone/tiny", revision="a" * 40, cache_dir=tmp_path)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    export.save_adapter(model, tmp_path / "adapter", weights_of(model))
    settings = read_json(tmp_path / "adapter/adapter_config.json")
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("someone/tiny", "a" * 40)


@pytest.mark.parametrize("change", ["none", "bfloat16", "merged", "pissa", "files"])
def test_a_base_that_a_script_has_changed_is_saved_with_the_adapter(tmp_path, change):
    start = save_tiny_model(tmp_path / "start")
    model = reloaded(start).bfloat16().float() if change == "bfloat16" else reloaded(start)
    if change == "merged":
        model = as_if_trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))).merge_and_unload()
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=change != "pissa" or "pissa_niter_1")
    model = as_if_trained(lora.add_adapters(loading.prepare(model), settings, 0))
    if change == "files":
        export.save_adapter(model, tmp_path / "adapter", weights_of(model))
        shutil.rmtree(start)
        save_tiny_model(start, seed=1)
    export.save_adapter(model, tmp_path / "adapter", weights_of(model), tiny_tokenizer())
    assert len(list(tmp_path.glob("base-*"))) == (change not in ("none", "bfloat16"))
    if change != "bfloat16":
        assert_same_logits(reloaded(tmp_path / "adapter"), model)


@pytest.mark.parametrize("portable", [False, True])
def test_an_adapter_of_a_4_bit_base_is_read_on_that_base_wherever_it_moves(tmp_path, portable):
    config = ModelConfig(name=plain(tmp_path / "start"), quantize="nf4")
    cpu = torch.device("cpu")
    model = as_if_trained(with_lora(quantize(loading.load_model(config), config, cpu), LoraConfig(rank=2), 0))
    export.save_adapter(model, tmp_path / "run/adapter", weights_of(model), portable=portable)
    assert (
        read_json(tmp_path / "run/adapter/adapter_config.json")["base_model_name_or_path"] == config.name
    ) == portable
    moved = ModelConfig(name=(tmp_path / "run").rename(tmp_path / "moved") / "adapter", quantize="nf4")
    assert_same_logits(loading.load_model(moved), model)
    with pytest.raises(InputError, match="would round that adapter away"):
        quantize(loading.load_model(moved), moved, cpu)


@pytest.mark.parametrize(
    "options",
    [
        {"layer_replication": [(0, 2), (1, 2)]},
        {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"},
        {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_be_saved_is_refused(options):
    settings = peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)
    with pytest.raises(InputError, match=next(iter(options))):
        lora.add_adapters(tiny_model(tie_word_embeddings=True), settings, 0)
