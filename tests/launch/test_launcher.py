import json
import os
import sys

import pytest
from safetensors.torch import load_file

import tandem
from tandem.errors import InputError
from tandem.launch import devices, slurm
from tandem.launch.hardware import Hardware
from tandem.launch.launcher import OWNER, Launcher, claim_rank
from tandem.launch.ranks import fit_to_launcher, is_follower
from tests.launch.processes import free_port, run_alone, torchrun

pytestmark = pytest.mark.slow

TWO_MACHINES = {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
FSDP, DEEPSPEED = {"ACCELERATE_USE_FSDP": "true"}, {"ACCELERATE_USE_DEEPSPEED": "true"}
DIMENSIONS = {
    "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
    "PARALLELISM_CONFIG_DP_SHARD_SIZE": "2",
    "PARALLELISM_CONFIG_TP_SIZE": "2",
    "PARALLELISM_CONFIG_CP_SIZE": "2",
}


@pytest.fixture
def launched(environment, configured):
    def fitted(variables, **degrees):
        environment.update(TWO_MACHINES | variables)
        return fit_to_launcher(configured({"trainer.parallel": degrees}))

    return fitted


@pytest.mark.parametrize(
    ("variables", "degrees", "expected"),
    [
        ({}, {}, (8, 1, 1, 1)),
        ({}, {"tensor": 2}, (4, 1, 2, 1)),
        ({}, {"shard": 8}, (1, 8, 1, 1)),
        ({"WORLD_SIZE": "1"}, {"shard": 2}, (1, 2, 1, 1)),
        (FSDP, {}, (1, 8, 1, 1)),
        (FSDP, {"sequence": 2}, (1, 4, 1, 2)),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"}, {}, (2, 4, 1, 1)),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "NO_SHARD"}, {}, (8, 1, 1, 1)),
        (FSDP | DIMENSIONS, {}, (1, 2, 2, 2)),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, {}, (1, 8, 1, 1)),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}, {}, (8, 1, 1, 1)),
    ],
)
def test_the_layout_follows_the_launcher(launched, variables, degrees, expected):
    config = launched(variables, **degrees)
    assert tuple(config.trainer.parallel.model_dump().values()) == expected
    assert fit_to_launcher(config) == config


@pytest.mark.parametrize(
    ("variables", "local"),
    [
        ({"LOCAL_RANK": "1", "LOCAL_SIZE": "4"}, (1, 4)),  # DeepSpeed's
        ({"LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, (1, 2)),
        ({"LOCAL_RANK": "1", "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_STEP_NUM_TASKS": "8"}, (1, 4)),
        ({"MASTER_ADDR": "localhost"}, (5, 8)),
        ({}, (0, 1)),
        ({"LOCAL_RANK": "1"}, "without LOCAL_WORLD_SIZE"),
        ({"LOCAL_RANK": "1", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NUM_TASKS": "2"}, "without LOCAL_WORLD"),
        ({"LOCAL_RANK": "4", "LOCAL_SIZE": "4"}, "LOCAL_RANK is 4 of 4"),
    ],
)
def test_each_launcher_says_how_many_ranks_share_a_machine(environment, variables, local):
    environment.update({"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "node0", "MASTER_PORT": "1"} | variables)
    if isinstance(local, str):
        with pytest.raises(InputError, match=local):
            Launcher.find()
    else:
        assert (Launcher.find().local_rank, Launcher.find().local_size) == local


def test_a_deepspeed_file_is_read(launched, tmp_path):
    file = tmp_path / "zero.json"
    file.write_text(json.dumps({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}))
    variables = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file), "ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}
    trainer = launched(DEEPSPEED | variables).trainer
    assert (trainer.parallel.shard, trainer.cpu_offload) == (8, True)


@pytest.mark.parametrize(
    ("variables", "degrees", "message"),
    [
        ({}, {"shard": 6}, "needs 6 processes, and the launcher started 8. The nearest valid layout is shard = 8"),
        (FSDP, {"replicas": 8}, "asks for FSDP.*Set shard = 8"),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, {"replicas": 8}, "asks for ZeRO-3"),
        (DIMENSIONS, {"shard": 8}, "contradicts accelerate's parallelism_config"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "Megatron"),
        ({"MASTER_ADDR": ""}, {}, "without MASTER_ADDR"),
    ],
)
def test_a_contradiction_is_refused(launched, variables, degrees, message):
    with pytest.raises(InputError, match=message):
        launched(variables, **degrees)


def test_gpus_that_the_launcher_left_spare_generate(launched, monkeypatch):
    monkeypatch.setattr(devices, "this_machine", lambda: Hardware(tuple("012345"), 16, None))
    placement = devices.place(launched({}))
    assert [assignment.devices for assignment in (placement.trainer, *placement.servers)] == [
        tuple("0123"),
        ("4",),
        ("5",),
    ]


def test_the_child_of_a_rank_is_no_rank(environment, configured):
    environment.update(TWO_MACHINES, RANK="1")
    assert is_follower()
    assert not slurm.should_submit(configured({"slurm": {}}))
    assert OWNER not in os.environ
    claim_rank()
    assert os.environ[OWNER] == str(os.getpid()) and is_follower()
    environment[OWNER] = "1"
    assert not is_follower()


TRL_SCRIPT = """
import pathlib, sys
from tandem import GRPOConfig, GRPOTrainer

folder, rows = pathlib.Path(sys.argv[1]), [{"prompt": f"{n} + 1 = ?"} for n in range(8)]
args = GRPOConfig(folder / "run", max_steps=2, num_generations=4, max_completion_length=16, learning_rate=1e-2)
trainer = GRPOTrainer(str(folder / "tiny"), lambda completions, **_: [c.count("a") for c in completions], args, rows)
trainer.train()
if metrics := trainer.evaluate(rows[:2]):
    print("evaluated", "eval_reward" in metrics)
trainer.save_model(folder / "saved")
"""


def check_run(run, dimension):
    layout = tandem.load_config(run / "config.toml").trainer.parallel
    assert getattr(layout, dimension) == layout.processes == 2
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["logprob_gap/max"]) for line in lines] == [(1, 0), (2, 0)]


def test_the_command_under_torchrun(project):
    done = run_alone(*torchrun(2), "-m", "tandem", "train", project, "--run.steps", "2", new_interpreters=True)
    assert done.returncode == 0, done.stderr
    check_run(project.parent / "run", "replicas")


def test_a_trl_script_under_accelerate_with_fsdp_trains_evaluates_and_saves(project):
    folder = project.parent
    (folder / "script.py").write_text(TRL_SCRIPT)
    machine = ["--num_machines=1", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2", *machine]
    done = run_alone(*launch, "--use_fsdp", "--fsdp_version=2", folder / "script.py", folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("evaluated True") == 1
    check_run(folder / "run", "shard")
    before, trained, saved = (
        load_file(folder / name / "model.safetensors")["lm_head.weight"] for name in ("tiny", "run/model", "saved")
    )
    assert saved.equal(trained)
    assert not saved.equal(before)
