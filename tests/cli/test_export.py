import json
import shutil
import signal

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tandem
from tandem.cli import main
from tandem.trainer.state import SavedWeights
from tests.support import count_of_a, save_tiny_model, tiny_tokenizer, train

KEEP_ALL = {"run__checkpoint_every": 1, "run__keep_checkpoints": 9}


def export(run, out, *flags):
    return main(["export", str(run), str(out), *map(str, flags)])


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lora", [{}, {"lora__rank": 2}], ids=["full", "lora"])
def test_an_exported_step_has_the_bytes_of_a_run_that_ended_there(project, lora):
    folder = project.parent
    save_tiny_model(folder / "tiny", tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(folder / "tiny", dtype=torch.bfloat16).save_pretrained(folder / "bf16")
    tiny_tokenizer().save_pretrained(folder / "bf16")
    settings = {"model__name": folder / "bf16", **lora}
    short = train(project, "short", run__steps=2, **settings)
    long = train(project, **KEEP_ALL, **settings)
    before = files(long.run_dir)

    assert export(long.run_dir, folder / "two", "--step", 2) == 0
    assert files(folder / "two") == files(short.model_dir)
    assert export(long.run_dir, folder / "half", "--dtype", "bfloat16") == 0
    halved = load_file(folder / "half/model.safetensors")
    for name, whole in load_file(long.model_dir / "model.safetensors").items():
        assert halved[name].dtype == torch.bfloat16
        assert torch.equal(halved[name], whole.bfloat16())
    assert json.loads((folder / "half/config.json").read_text())["dtype"] == "bfloat16"

    assert export(long.run_dir, folder / "adapter", "--step", 2, "--adapter") == (0 if lora else 2)
    if lora:
        assert files(folder / "adapter") == files(short.run_dir / "adapter")
        assert export(long.run_dir, folder / "small", "--adapter", "--dtype", "bfloat16") == 0
        assert {one.dtype for one in load_file(folder / "small/adapter_model.safetensors").values()} == {torch.bfloat16}
    assert files(long.run_dir) == before


def test_a_running_run_keeps_a_checkpoint_while_it_is_being_exported(project, monkeypatch, usual_weights):
    run = train(project, run__steps=1, run__keep_checkpoints=1).run_dir
    read = SavedWeights.__init__

    def train_on_and_read(*arguments):
        train(project, run__steps=2, run__keep_checkpoints=1)
        read(*arguments)

    monkeypatch.setattr(SavedWeights, "__init__", train_on_and_read)
    assert export(run, project.parent / "out") == 0
    assert (project.parent / "out/model.safetensors").read_bytes() == usual_weights(run__steps=1)
    train(project, run__steps=3, run__keep_checkpoints=1)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-000003"]


def test_an_export_that_gets_sigterm_leaves_nothing_behind(project, monkeypatch):
    run = train(project, run__steps=1).run_dir
    before = set(project.parent.rglob("*"))
    monkeypatch.setattr(SavedWeights, "read", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert export(run, project.parent / "out") == 1
    assert set(project.parent.rglob("*")) == before


def test_a_script_s_own_adapters_and_tokenizer_are_exported(project):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += " "
    args = tandem.GRPOConfig(
        str(project.parent / "run"),
        max_steps=1,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=16,
        learning_rate=1e-2,
        report_to="none",
    )
    adapters = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["v_proj"])
    model = str(project.parent / "tiny")
    tandem.GRPOTrainer(
        model, count_of_a, args, [{"prompt": "a"}], processing_class=tokenizer, peft_config=adapters
    ).train()
    assert export(project.parent / "run", project.parent / "out") == 0
    assert (
        files(project.parent / "out")["model.safetensors"] == files(project.parent / "run/model")["model.safetensors"]
    )
    shutil.rmtree(project.parent / "run/checkpoints")
    assert export(project.parent / "run", project.parent / "repeated", "--step", 1) == 0
    assert files(project.parent / "repeated") == files(project.parent / "out")
    assert AutoTokenizer.from_pretrained(project.parent / "out").chat_template == tokenizer.chat_template


def test_what_cannot_be_exported_is_named(project, tmp_path_factory, capsys):
    result = train(project, run__steps=2, lora__rank=2, **KEEP_ALL)
    moved = shutil.move(project.parent, tmp_path_factory.mktemp("moved") / "project")
    run = moved / "run"

    def said(status, *arguments):
        capsys.readouterr()
        assert export(*arguments) == status
        return "".join(capsys.readouterr())

    assert "Choose from 0 to 2" in said(2, run, moved / "out", "--step", 7)
    assert "--step" in said(2, run / "checkpoints/step-000001", moved / "out")
    assert "not an empty folder" in said(2, run, moved / "tiny")
    assert "the run's own" in said(2, run, run / "best")
    tensors = next(run.glob("checkpoints/step-000002/tensors/*.distcp"))
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"?")
    assert "is damaged" in said(0, run, moved / "repeated", "--step", 2)
    assert files(moved / "repeated") == files(run / "model")
    assert "model of step 1" in said(0, run, moved / "out")
    save_tiny_model(moved / "tiny", seed=1)
    assert f"{result.run_dir.parent / 'tiny'}, which is gone" in said(2, run, moved / "other")
