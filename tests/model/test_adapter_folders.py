import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tandem
from tandem.config.locations import check_model
from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.launch.layouts import tensor_limits
from tandem.model import loading
from tandem.model.sharding.lazy import load_lazily
from tandem.servers.clients.commands import engine_command, sends_adapter
from tandem.types import DeviceAssignment
from tests.support import save_tiny_model, train, weights

IDS = torch.tensor([[1, 5, 9, 14, 7, 30]])


def save_adapter(base, folder, extra_tokens=0, **options):
    """Saves an adapter as a fine-tuning script would. Returns its logits, from peft's unmerged model."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(model.config.vocab_size + extra_tokens, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight) * weight.requires_grad)
    model.save_pretrained(folder)
    return model.eval()(IDS).logits


def edit(adapter, **settings):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "extra_tokens": 3},
        {"extra_tokens": 3},
    ],
    ids=str,
)
def test_an_adapter_loads_as_the_model_that_peft_runs(tmp_path, options):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    expected = save_adapter(base, tmp_path / "sft", **options)
    config = ModelConfig(name=tmp_path / "sft")
    check_model("model.name", config.name, "main")
    for model in (loading.load_model(config), load_lazily(config)):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
        assert all(weight.requires_grad and "lora" not in name for name, weight in model.named_parameters())
    assert loading.load_architecture(config).vocab_size == expected.shape[-1]
    assert loading.load_tokenizer(config).chat_template
    assert tensor_limits(config).degrees(8) == tensor_limits(ModelConfig(name=base)).degrees(8)


def test_a_second_stage_is_the_same_from_the_adapter_as_from_the_merged_model(project):
    first = train(
        project, "first", python={"eval_dataset": ["a"]}, run__steps=1, lora={"rank": 2, "target_modules": ["v_proj"]}
    )
    settings = {"run__steps": 2, "lora__rank": 4, "algorithm__beta": 0.1}
    second = train(project, "second", model__name=first.run_dir / "adapter", **settings)
    assert weights(second) == weights(train(project, "merged", model__name=first.model_dir, **settings))

    shutil.move(first.run_dir / "adapter", project.parent / "gone")  # peft needs only the base for what holds both
    for adapter, whole in (
        (second.run_dir / "adapter", second.model_dir),
        (first.run_dir / "best/adapter", first.run_dir / "best"),
    ):
        expected = AutoModelForCausalLM.from_pretrained(whole)(IDS).logits
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
        torch.testing.assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=0)

    save_tiny_model(project.parent / "tiny", seed=1)
    with pytest.raises(InputError, match=r"model\.name: its contents have changed"):
        train(project, "second", model__name=project.parent / "gone", **settings)


def test_other_engines_start_on_the_base_and_are_sent_whole_weights(project):
    base = project.parent / "tiny"
    save_adapter(base, project.parent / "sft")
    config = tandem.load_config(project, {"model.name": project.parent / "sft", "lora": {}, "generator.engine": "vllm"})
    assert str(base) in engine_command(config, DeviceAssignment(), "127.0.0.1", 1).words
    assert not sends_adapter(config)


def test_a_base_that_was_named_by_a_relative_path_is_found_above_the_adapter(project):
    adapter = project.parent / "runs/sft"
    expected = save_adapter(project.parent / "tiny", adapter)
    edit(adapter, base_model_name_or_path="./tiny")
    torch.testing.assert_close(loading.load_model(ModelConfig(name=adapter))(IDS).logits, expected, atol=1e-4, rtol=0)


def test_a_relative_base_is_never_the_runs_own_model_and_never_a_guess(project):
    run, adapter = project.parent / "run", project.parent / "run/adapter"
    expected = save_adapter(shutil.move(project.parent / "tiny", project.parent / "model"), adapter)
    edit(adapter, base_model_name_or_path="model")
    save_tiny_model(run / "model", seed=1)
    with pytest.raises(InputError, match=r"'model' may be .* or .*run/model"):
        loading.load_model(ModelConfig(name=adapter))
    (run / "run.json").touch()
    torch.testing.assert_close(loading.load_model(ModelConfig(name=adapter))(IDS).logits, expected, atol=1e-4, rtol=0)


def test_mistakes_in_an_adapter_are_named(project):
    adapter = project.parent / "sft"
    save_adapter(project.parent / "tiny", adapter)

    def refused(message, **settings):
        edit(adapter, **settings)
        with pytest.raises(InputError, match=message):
            check_model("model.name", str(adapter), "main")
            loading.load_model(ModelConfig(name=adapter))

    shallow = save_tiny_model(project.parent / "shallow", num_hidden_layers=1)
    refused("has no place for", base_model_name_or_path=str(shallow))
    refused(r"has the shape \(3, 48\), but the rank", r=5)
    refused("layer_replication", r=3, layer_replication=[[0, 2]])
    edit(adapter, layer_replication=None)
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in list(tensors.items())[1:]}, adapter / "adapter_model.safetensors"
    )
    refused("it lacks", base_model_name_or_path=str(project.parent / "tiny"))
    (adapter / "adapter_model.safetensors").unlink()
    refused("has no adapter_model.safetensors")
    refused("no folder .*moved.*base_model_name_or_path", base_model_name_or_path=str(project.parent / "moved"))
    refused("builds on itself", base_model_name_or_path=str(adapter))
    refused("names no model", base_model_name_or_path=None)
    refused("not LoRA", peft_type="IA3")
