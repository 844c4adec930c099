"""QLoRA, against bitsandbytes' quantizer and decoder, and against unmodified `transformers` on the decoded model."""

import copy

import bitsandbytes
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import tandem
from tandem.errors import InputError
from tandem.kernels.compact import stored
from tandem.kernels.nf4 import NF4, encode_blocks
from tandem.model.build import start_policy
from tandem.run.export import export_checkpoint
from tandem.servers.clients.commands import sends_adapter
from tests import support
from tests.support import count_of_a, gradient_of, relative_error, steps, train, weights, write_project

# The down projection's width is no multiple of 64, so its blocks span rows.
SIZES = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 4}
QLORA = {"model__quantize": "nf4", "lora__rank": 2}
ROWS = [{"prompt": "1 + 1"}, {"prompt": "abc"}]


def four_bits(**options):
    return transformers.BitsAndBytesConfig(**{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | options)


def loaded_in_four_bits(folder, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=four_bits(**options), dtype=torch.float32, device_map="cpu")


def decoded_by_bitsandbytes(folder, **options):
    """A plain model with the values that bitsandbytes multiplies by."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, layer in loaded_in_four_bits(folder, **options).named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            values = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            target = plain.get_submodule(name)
            target.weight.data = values if isinstance(target, torch.nn.Linear) else values.T.contiguous()
    return plain


def assert_same_base(adapted, plain):
    found = {name.replace(".base_layer", ""): weight for name, weight in adapted.get_base_model().named_parameters()}
    assert all(torch.equal(found[name], weight) for name, weight in plain.named_parameters())
    assert any(isinstance(stored(weight), NF4) for weight in found.values())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("quantized"), **SIZES)


@pytest.fixture(scope="module")
def finished(project):
    return train(project, algorithm__beta=0.1, **QLORA)


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 5), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_codes_scales_and_values_are_those_of_bitsandbytes(rows, blocks, dtype):
    weight = torch.randn(rows + 1, 64 * blocks, generator=torch.Generator().manual_seed(rows)).to(dtype)
    weight[0, :64] = 0
    packed, state = bitsandbytes.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    codes, scales = encode_blocks(weight)
    assert torch.equal(codes, packed.flatten()) and torch.equal(scales, state.absmax)
    state.dtype = torch.float32
    assert torch.equal(
        NF4.of(codes, scales, len(weight)).decode(), bitsandbytes.functional.dequantize_4bit(packed, state)
    )


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_the_gradient_is_that_of_transformers_on_the_decoded_model(tmp_path, model_type):
    project = write_project(tmp_path, model_type, **SIZES)
    policy = start_policy(tandem.load_config(project, {"model.quantize": "nf4", "lora.rank": 3}))
    plain = decoded_by_bitsandbytes(tmp_path / "tiny")
    assert policy.backend.kernels.EXACT
    assert_same_base(policy.model, plain)

    plain = peft.get_peft_model(plain, copy.deepcopy(policy.model.active_peft_config)).eval()
    for name, weight in plain.named_parameters():
        if weight.requires_grad:
            policy.model.get_parameter(name).data.copy_(weight.data.normal_(std=0.1))
    groups = support.random_trees(0, [(7, [5, 1, 3]), (1, [4])])
    expected = torch.cat(support.padded_logprobs(plain, groups, 0.7))
    logprobs = policy.logprobs(groups, 0.7)
    torch.autograd.backward([expected.sum(), logprobs.sum()])
    assert relative_error(logprobs.detach(), expected.detach()) < 1e-6
    assert relative_error(gradient_of(policy.model), gradient_of(plain)) < 1e-5


def test_a_run_has_no_gap_and_saves_the_decoded_base_with_its_adapter(project, finished):
    assert [line["logprob_gap/max"] for line in steps(finished)] == [0.0] * 3
    assert steps(finished)[0]["kl"] == 0 < steps(finished)[-1]["kl"]
    base = decoded_by_bitsandbytes(project.parent / "tiny")
    expected = peft.PeftModel.from_pretrained(base, finished.run_dir / "adapter").merge_and_unload().state_dict()
    saved = load_file(finished.model_dir / "model.safetensors")
    assert saved.keys() == expected.keys() and all(torch.equal(saved[name], expected[name]) for name in saved)


@pytest.mark.slow
def test_a_run_resumes_and_exports_to_the_same_bytes(project, finished, tmp_path):
    train(project, tmp_path / "run", algorithm__beta=0.1, run__steps=2, **QLORA)
    with pytest.raises(InputError, match=r"model\.quantize: \"nf4\" is now unset\nPass --restart"):
        train(project, tmp_path / "run", algorithm__beta=0.1, lora__rank=2)
    assert weights(train(project, tmp_path / "run", algorithm__beta=0.1, **QLORA)) == weights(finished)
    export_checkpoint(tmp_path / "run", tmp_path / "out", None, "float32", as_adapter=False)
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == weights(finished)


def test_what_cannot_work_is_refused_before_training(project, finished, tmp_path):
    for message, overrides in {
        r"Add \[lora\]": {"model__quantize": "nf4"},
        "cannot be sharded": QLORA | {"trainer__parallel__shard": 2},
        "would round that adapter away": QLORA | {"model__name": finished.model_dir},
    }.items():
        with pytest.raises(InputError, match=message):
            train(project, tmp_path / "run", **overrides)


def test_an_external_engine_is_not_sent_an_adapter_for_a_base_that_it_lacks(project):
    assert sends_adapter(tandem.load_config(project, {"lora.rank": 2}))
    assert not sends_adapter(tandem.load_config(project, {"lora.rank": 2, "model.quantize": "nf4"}))


def script(model, folder, **options):
    arguments = tandem.GRPOConfig(
        str(folder), max_steps=2, logging_steps=1, learning_rate=0.01, num_generations=4, max_completion_length=8
    )
    return tandem.GRPOTrainer(model, count_of_a, arguments, ROWS, **options)


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=pytest.mark.slow) for way in ("by name", "loaded")] + ["with adapters"]
)
def test_a_trl_script_trains_the_base_that_bitsandbytes_would(project, tmp_path, way):
    folder = project.parent / "tiny"
    options = (
        {} if way == "by name" else {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["k_proj", "lm_head"]}
    )
    adapters = peft.LoraConfig(r=2, target_modules="all-linear")
    if way == "by name":
        trainer = script(str(folder), tmp_path, quantization_config=four_bits(), peft_config=adapters)
    elif way == "loaded":
        trainer = script(loaded_in_four_bits(folder, **options), tmp_path, peft_config=adapters)
    else:
        prepared = peft.prepare_model_for_kbit_training(loaded_in_four_bits(folder, **options))
        trainer = script(peft.get_peft_model(prepared, adapters), tmp_path)
    trainer.train()
    lines = [line for line in trainer.state.log_history if "grad_norm" in line]
    assert lines and all(line["logprob_gap/max"] == 0 < line["grad_norm"] for line in lines)
    assert_same_base(trainer.model, decoded_by_bitsandbytes(folder, **options))

    trainer.save_model()
    ids = torch.tensor([[5, 6, 7, 8]])
    theirs = peft.PeftModel.from_pretrained(loaded_in_four_bits(folder, **options), tmp_path)
    assert relative_error(trainer.model(ids).logits.detach(), theirs.train()(ids).logits.detach()) < 1e-5
    export_checkpoint(tmp_path, tmp_path / "exported", None, "float32", as_adapter=False)
    assert (tmp_path / "exported/model.safetensors").read_bytes() == (tmp_path / "model/model.safetensors").read_bytes()


def test_a_trl_script_is_told_what_to_change(project, tmp_path):
    folder = project.parent / "tiny"
    pissa = peft.LoraConfig(init_lora_weights="pissa")
    for message, model, options in [
        ("peft_config: is required", str(folder), {"quantization_config": four_bits()}),
        ("changes the base model", str(folder), {"quantization_config": four_bits(), "peft_config": pissa}),
        ("only those in NF4", loaded_in_four_bits(folder, bnb_4bit_quant_type="fp4"), {"peft_config": pissa}),
        ("applies only to a model's name", support.tiny_model(), {"quantization_config": four_bits()}),
    ]:
        with pytest.raises(InputError, match=message):
            script(model, tmp_path, **options)
