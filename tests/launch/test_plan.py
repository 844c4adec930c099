import re
import shutil
from types import SimpleNamespace

import pytest

import tandem
from tandem.cli import main
from tandem.config.files import dump_config, load_config
from tandem.launch.cluster.placement import place_job
from tandem.launch.hardware import Hardware
from tandem.model import loading, lora
from tandem.plan.arrangement import with_cluster_layout, with_default_layout
from tandem.plan.disk import estimate_disk
from tandem.plan.memory import Estimate
from tandem.plan.shape import read_shape
from tests.launch.shapes import PARAMETERS, flags_of, plan_of, save_shape
from tests.pretended import run as pretended
from tests.support import count_of_a


def hardware(nodes, gpus, memory):
    return {"cluster.nodes": nodes, "cluster.gpus_per_node": gpus, "cluster.memory_gb": memory}


@pytest.fixture
def file(tmp_path, configured):
    (tmp_path / "plan.toml").write_text(dump_config(configured()))
    return tmp_path / "plan.toml"


def test_four_absent_nodes(file, capsys):
    overrides = {"trainer.parallel.shard": 24, "cluster.generator_fraction": 0.25, "algorithm.beta": 0.1}
    plan = plan_of(capsys, file, hardware(4, 8, 80) | overrides | {"generator.parallel.tensor": 2})
    trainer, generator = plan["roles"]
    assert (trainer["nodes"], trainer["processes_per_node"], generator["nodes"]) == ([0, 1, 2], 8, [3])
    assert (plan["generation"]["servers"], plan["batch"]["samples_per_step"], plan["fits"]) == (4, 64, True)
    share = 4 * PARAMETERS["llama-3.1-8b"] / 24 / 2**30
    state = [trainer["memory_gb"][part] for part in ("weights", "gradients", "optimizer", "reference")]
    assert state == pytest.approx([share, share, 2 * share, share], abs=1e-3)
    # Two prompts and 16 samples of 512 tokens, in 32 layers of 4 KV heads of 128, in bfloat16.
    assert generator["memory_gb"]["kv_cache"] == pytest.approx(18 * 512 * 2 * 32 * 4 * 128 * 2 / 2**30, abs=1e-3)
    assert "trainer_nodes = 3 and generator_nodes = 1" in plan["notes"][0]


@pytest.mark.parametrize(
    ("model", "overrides", "key"),
    [
        ("llama-3.1-8b", hardware(1, 8, 80) | {"trainer.parallel.replicas": 8}, "trainer.parallel.shard"),
        ("llama-3.1-8b", hardware(1, 1, 80), "lora.rank"),
        ("llama-3.1-70b", hardware(4, 8, 80), "generator.parallel.tensor"),
        ("llama-3.1-70b", hardware(1, 1, 80), "model.quantize"),
        ("llama-3.1-70b", hardware(1, 1, 40), "cluster.gpus_per_node"),
        ("llama-3.1-70b", hardware(None, 8, 80) | {"slurm.generator_nodes": 1}, "generator.parallel.tensor"),
        ("smollm2-135m", hardware(1, 0, 3.5), "trainer.activation_checkpointing"),
    ],
)
def test_a_suggestion_fits_when_it_is_pasted(file, tmp_path, capsys, model, overrides, key):
    flags = flags_of(overrides | {"model.name": save_shape(tmp_path, model)})
    assert main(["plan", str(file), *flags]) == 0
    suggested = capsys.readouterr().out.partition("does not fit. This would:\n")[2].splitlines()[0].split()
    assert f"--{key}" in suggested
    assert main(["plan", str(file), *flags, *suggested]) == 0
    assert "so the run fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpus", "memory", "fraction", "fits"),
    [(1, 80, None, True), (1, 56, None, False), (1, 56, 0.4, True), (2, 80, 0.1, False)],
)
def test_the_weights_of_vllm_must_fit_in_its_part_of_a_gpu(file, capsys, gpus, memory, fraction, fits):
    overrides = {"lora.rank": 8, "trainer.activation_checkpointing": "true", "generator.engine": "vllm"}
    overrides |= {"generator.memory_fraction": fraction}
    assert plan_of(capsys, file, hardware(1, gpus, memory) | overrides)["fits"] == fits


def test_a_7b_on_eight_gpus_is_given_all_of_them_with_room_to_spare(file, tmp_path, capsys):
    machine = hardware(1, 8, 80) | {"model.name": save_shape(tmp_path, "qwen2.5-7b")}
    wasteful = plan_of(capsys, file, machine | {"trainer.parallel.shard": 3})
    assert wasteful["fits"] and wasteful["suggestion"] == {"trainer.parallel.shard": 8}
    advised = plan_of(capsys, file, machine | {"trainer.parallel.shard": 8})
    assert advised["peak_gb"] < 0.9 * 80 and advised["suggestion"] is None


@pytest.mark.parametrize(
    ("model", "gpus", "overrides", "expected"),
    [
        ("smollm2-135m", 1, {}, (1, 1, "shared", 0)),
        ("smollm2-135m", 2, {}, (2, 1, "shared", 0)),
        ("smollm2-135m", 8, {}, (8, 1, "shared", 0)),
        ("smollm2-135m", 3, {"rollout.max_lag": 1}, (2, 1, "separate", 1)),
        ("smollm2-135m", 8, {"cluster.generator_fraction": 0.25, "rollout.max_lag": 1}, (6, 1, "separate", 2)),
        ("qwen2.5-7b", 8, {}, (1, 8, "shared", 0)),
        ("qwen2.5-7b", 8, {"lora.rank": 8, "model.quantize": "nf4"}, (8, 1, "shared", 0)),
        ("qwen2.5-7b", 8, {"rollout.max_lag": 1}, (1, 4, "separate", 4)),
    ],
)
def test_with_no_layout_every_gpu_is_used(file, tmp_path, capsys, model, gpus, overrides, expected):
    plan = plan_of(capsys, file, hardware(1, gpus, 80) | {"model.name": save_shape(tmp_path, model)} | overrides)
    layout, generation = plan["layout"], plan["generation"]
    assert (layout["replicas"], layout["shard"], generation["placement"], generation["servers"]) == expected
    assert plan["fits"] and "idle" not in str(plan["notes"])


@pytest.mark.slow
def test_a_run_takes_the_layout_that_the_plan_shows_and_records_it(tmp_path):
    settings = {"cluster.gpus_per_node": 2, "cluster.memory_gb": 80, "rollout.max_new_tokens": 8, "run.steps": 1}
    file = pretended.write_config(tmp_path, "qwen3-0.6b", settings, num_hidden_layers=1)
    plan, _ = pretended.plan_and_count(file)
    assert load_config(file).trainer.parallel.processes == 1
    assert load_config(tmp_path / "run" / "config.toml").trainer.parallel.replicas == plan["layout"]["replicas"] == 2


@pytest.mark.parametrize(
    ("model", "memory", "expected"),
    [("smollm2-135m", 80, (16, 1)), ("llama-3.1-8b", 80, (2, 8)), ("llama-3.1-8b", 32, (1, 16))],
)
def test_a_cluster_with_no_layout_is_sharded_as_far_as_it_must_be(configured, tmp_path, model, memory, expected):
    def layout(config, resumes=False):
        here = Hardware(tuple("01234567"), 8, memory * 2**30)
        found = with_cluster_layout(config, place_job(config, here).config, here, resumes=resumes).trainer.parallel
        return found.replicas, found.shard

    cluster = {"cluster.nodes": 2, "trainer.activation_checkpointing": True}
    assert layout(configured(cluster, model)) == expected
    chosen = configured(cluster | {"trainer.parallel.replicas": 4, "trainer.parallel.shard": 4}, model)
    (tmp_path / "run" / "checkpoints" / "step-000001").mkdir(parents=True)
    (tmp_path / "run" / "config.toml").write_text(dump_config(chosen))
    assert layout(chosen) == layout(configured(cluster, model), resumes=True) == (4, 4)


def test_a_resumed_run_keeps_its_layout_while_there_are_gpus_enough(configured, tmp_path):
    def layout(gpus, resumes=True):
        here = Hardware(tuple("01234567"[:gpus]), 8, 80 * 2**30)
        found = with_default_layout(configured(model="smollm2-135m"), here, resumes=resumes).trainer.parallel
        return found.replicas, found.shard

    assert layout(8) == (8, 1)
    (tmp_path / "run" / "checkpoints" / "step-000001").mkdir(parents=True)
    for recorded in (1, 4):
        (tmp_path / "run" / "config.toml").write_text(dump_config(configured({"trainer.parallel.shard": recorded})))
        assert layout(8) == (1, recorded)
    assert (layout(2), layout(8, resumes=False)) == ((2, 1), (8, 1))


@pytest.mark.parametrize(
    "overrides",
    [
        hardware(1, 1, 80) | {"lora.rank": 8, "generator.engine": "vllm"},
        hardware(1, 2, 80) | {"lora.rank": 8, "generator.engine": "vllm", "generator.memory_fraction": 0.1},
        hardware(1, 0, 500) | {"trainer.parallel.shard": 2},
    ],
)
def test_the_table_and_the_verdict_give_one_peak(file, capsys, overrides):
    assert main(["plan", str(file), *flags_of(overrides)]) == 0
    table, _, verdict = capsys.readouterr().out.partition("The fullest")
    last_row = re.findall(r"\d+\.\d+", table.strip().splitlines()[-1])
    assert max(last_row, key=float) == re.search(r"needs about (\S+) GiB", verdict)[1]


def test_it_says_how_many_samples_decode_at_once_and_warns_of_few(file, capsys):
    roomy = plan_of(capsys, file, hardware(1, 1, 80) | {"lora.rank": 8})
    assert roomy["decoding"] == {"samples": 64, "at_once": 64} and "at once" not in str(roomy["notes"])
    # A token takes 128 KiB, and a sample has 512 of its own and an eighth of the prompt's 512.
    cramped = plan_of(capsys, file, hardware(1, 1, 80) | {"lora.rank": 8, "generator.cache_gb": 1})
    assert cramped["decoding"]["at_once"] == 8192 // 576 and "Only 14 of 64 samples" in str(cramped["notes"])
    assert cramped["suggestion"] == {"generator.cache_gb": None}


@pytest.mark.parametrize("adapters", [{}, {"lora.rank": 32}])
def test_the_disk_is_that_of_a_real_run(project, capsys, monkeypatch, adapters):
    overrides = {"run.checkpoint_every": 1, "run.steps": 2, "run.keep_checkpoints": 2} | adapters
    config = load_config(project, overrides)
    planned = estimate_disk(config, read_shape(config), has_servers=False, shared=True)
    folder = tandem.train(config, rewards=count_of_a).run_dir

    def size(*patterns):
        return sum(path.stat().st_size for pattern in patterns for path in folder.rglob(pattern))

    assert planned.model == pytest.approx(size("*.safetensors"), rel=0.05)
    assert planned.checkpoints <= size("*.distcp") < 2 * planned.checkpoints  # each tiny tensor has a header
    assert planned.rollouts == pytest.approx(size("step-*.jsonl"), rel=0.5)
    capsys.readouterr()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=planned.total - 1))
    assert "The disk of run.dir has only" in str(plan_of(capsys, project, overrides)["notes"])


def test_nothing_is_suggested_where_nothing_fits(file, capsys):
    plan = plan_of(capsys, file, hardware(1, 0, 8))
    assert (plan["fits"], plan["suggestion"]) == (False, None)


@pytest.mark.parametrize("visible", ["6,7", "3,1", "GPU-aa11,GPU-bb22"])
def test_the_mapping_of_visible_devices_is_printed(file, capsys, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("tandem.launch.hardware._torch_has_cuda", lambda: False)
    assert main(["plan", str(file), "--cluster.generator_devices", "[0]"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert f"on GPU {visible.split(',')[0]} (visible as 0)" in lines["Generator"]
    assert f"on GPU {visible.split(',')[1]}" in lines["Trainer"]


@pytest.mark.parametrize("adapters", [None, {"rank": 4}, {"rank": 4, "target_modules": ["q_proj", "down_proj"]}])
def test_weights_and_gradients_are_those_of_the_real_model(project, adapters):
    config = load_config(project, {"lora": adapters})
    model = loading.load_model(config.model)
    model = lora.add_adapters(model, lora.peft_config(config.lora), 0) if adapters else model
    shape = read_shape(config)
    memory = Estimate(config, shape, Hardware((), 1, None)).trainer(generates=True)
    assert memory.weights == sum(weight.nbytes for weight in model.parameters())
    assert memory.gradients == sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert shape.prompt_tokens == len("^user:9 + 81 = ?$^assistant:")


def test_a_model_without_a_tensor_parallel_plan_is_refused(file, tmp_path, capsys):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text('{"model_type": "gpt2"}')
    assert plan_of(capsys, file, {"model.name": tmp_path / "gpt2"})["model"]["parameters"] == 124_439_808
    assert main(["plan", str(file), "--model.name", str(tmp_path / "gpt2"), "--trainer.parallel.tensor", "2"]) == 2
    assert "no tensor-parallel plan" in capsys.readouterr().err
