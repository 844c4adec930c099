"""Runs on the lowest versions that pyproject.toml allows: `make test-lowest`."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

import tandem
from tandem.cli import main
from tests.support import steps, train, weights, write_project

pytestmark = pytest.mark.skipif("TANDEM_TEST_LOWEST" not in os.environ, reason="needs `make test-lowest`")


def test_the_lowest_versions_are_installed():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for wanted in map(Requirement, project["dependencies"] + extras["tensorboard"] + extras["wandb"]):
        (lowest,) = (bound.version for bound in wanted.specifier if bound.operator == ">=")
        assert Version(Version(version(wanted.name)).public) == Version(lowest), wanted


def test_the_commands_in_one_process(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    folder = project.parent
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "french.csv").write_bytes("prompt,answer\ndéjà vu à côté de l'été: 1 + 1 = ?,2\n".encode("cp1252"))
    settings = tomllib.loads(project.read_text())
    settings["data"] = {"train": "rows.parquet", "eval": "french.csv"}
    settings["rewards"].append({"function": "math_answer"})
    settings["run"]["report_to"] = ["tensorboard", "wandb"]
    settings |= {"lora": {"rank": 4}, "algorithm": {"beta": 0.1}}
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump(settings))

    for words in (["plan"], ["check"], ["train", "--run.steps", "2"], ["train"]):
        assert main([words[0], str(config), *words[1:]]) == 0
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["logprob_gap/max"]) for line in lines if "loss" in line] == [(1, 0), (2, 0), (3, 0)]
    assert list(folder.glob("run/**/*tfevents*")) and list(folder.glob("run/**/*.wandb"))
    assert main(["export", str(folder / "run"), str(folder / "exported")]) == 0


def test_a_trl_script_on_a_data_set(project):
    import datasets

    from tandem.trl import GRPOConfig, GRPOTrainer
    from tests.support import count_of_a

    args = GRPOConfig(project.parent / "run", max_steps=2, num_generations=4, max_completion_length=8, report_to="none")
    rows = datasets.load_dataset("json", data_files=str(project.with_name("rows.jsonl")), cache_dir=project.parent)
    assert GRPOTrainer(str(project.with_name("tiny")), count_of_a, args, rows["train"]).train().global_step == 2


def test_lora_reaches_the_experts_and_the_dense_layers(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]}
    project = write_project(tmp_path, "qwen3_moe", **experts)
    result = train(project, lora__rank=2, run__steps=1)
    before = safetensors.torch.load_file(tmp_path / "tiny/model.safetensors")
    after = safetensors.torch.load(weights(result))
    changed = [name for name in before if not before[name].equal(after[name])]
    assert any("layers.0.mlp.up_proj" in name for name in changed)
    assert any("layers.1.mlp.experts" in name for name in changed)


def test_two_ranks(project):
    command = [sys.executable, "-m", "tandem", "train", project, "--trainer.parallel.shard", "2"]
    subprocess.run(command, check=True)
    run = project.with_name("run")
    assert tandem.load_config(run / "config.toml").trainer.parallel.shard == 2
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["logprob_gap/max"]) for line in lines] == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize("transport", ["broadcast", "http"])
def test_a_server_gives_the_weights_of_one_process(project, usual_weights, transport):
    result = train(project, generator__placement="separate", generator__weight_sync=transport)
    assert steps(result)[-1]["servers"] == 1 and weights(result) == usual_weights()
