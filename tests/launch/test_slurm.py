"""The script and its submission, with Slurm's commands mocked. test_real_slurm.py runs the job."""

import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.cli import main
from tandem.config.cluster import minutes_of
from tandem.config.files import load_config
from tandem.errors import InputError, TandemError
from tandem.launch import slurm
from tandem.launch.cluster.placement import place_job
from tandem.launch.hardware import described_node
from tandem.launch.slurm import job
from tandem.launch.slurm.job import allocated_gpus
from tandem.launch.slurm.script import batch_script

NODES = {"slurm.trainer_nodes": 2, "slurm.generator_nodes": 1}


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


def test_the_script_asks_for_what_the_config_says(configured, tmp_path):
    settings = {"partition": "gpu", "account": "lab", "time": "4:00:00", "options": ["--qos=high", "--mem-per-gpu=9G"]}
    script = batch_script(configured({"slurm": settings, "cluster.gpus_per_node": 8} | NODES))
    assert directives(script) == [
        "--job-name=tandem-run", "--partition=gpu", "--account=lab", "--time=4:00:00", "--nodes=3", "--gpus-per-node=8",
        "--exclusive", "--signal=B:USR1@600", "--requeue", f"--output={tmp_path}/run/slurm/%j.log",
        "--open-mode=append", "--qos=high", "--mem-per-gpu=9G",
    ]  # fmt: skip


@given(st.lists(st.sampled_from([" ", "'", '"', "$(touch x)", "`touch x`", ";", "#", "%j", "é", "*"]), min_size=1))
def test_users_text_stays_text(configured, tmp_path, monkeypatch, pieces):
    text = "a" + "".join(pieces)
    python = tmp_path / "my python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$GREETING" "$3"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    settings = {"account": text, "setup": ["export GREETING=$(echo hello)"]}
    script = batch_script(configured({"slurm": settings, "run.dir": tmp_path / text}))
    printed = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["hello", f"{tmp_path}/{text}/slurm/config.toml"]
    assert not (tmp_path / "x").exists()
    options = [shlex.split(line, comments=True) for line in directives(script)]
    assert [f"--account={text}"] in options
    assert [f"--output={tmp_path}/{text.replace('%', '%%')}/slurm/%j.log"] in options


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("slurm.partition", "gpu\ntouch x"),
        ("slurm.options", ["--qos=a\ntouch x"]),
        ("slurm.options", ["-p gpu"]),
        ("slurm.time", "4h"),
        ("slurm.time", 14400),  # which is how YAML reads 4:00:00
        ("run.dir", "a\ntouch x"),
    ],
)
def test_what_cannot_be_written_in_a_script_is_refused(configured, key, value):
    with pytest.raises(InputError, match=key):
        batch_script(configured({"slurm": {}, key: value}))


def test_time_limits():
    limits = {"90": 90, "1:30": 1.5, "2:00:30": 120.5, "1-2": 1560, "1-2:03": 1563, "1-0:00:30": 1440.5}
    assert {text: minutes_of(text) for text in limits} == limits


@pytest.mark.parametrize(
    ("overrides", "replicas", "ranks", "servers"),
    [
        ({}, 2, 1, [""]),
        ({"cluster.generator_fraction": 0.5}, 2, 1, [""]),
        ({"cluster.gpus_per_node": 4}, 8, 4, ["0", "1", "2", "3"]),
        (
            {"cluster.gpus_per_node": 4, "trainer.parallel.tensor": 2, "generator.parallel.tensor": 2},
            4,
            4,
            ["01", "23"],
        ),
        ({"cluster.gpus_per_node": 4, "trainer.parallel.shard": 4, "generator.parallel.replicas": 2}, 1, 2, ["0", "1"]),
        ({"cluster.gpus_per_node": 4, "slurm.generator_nodes": 2, "generator.parallel.replicas": 2}, 8, 4, ["0"]),
        ({"cluster.gpus_per_node": 4, "slurm.generator_nodes": 0, "cluster.generator_devices": [3]}, 6, 3, []),
    ],
)
def test_ranks_and_servers_fill_their_nodes(configured, overrides, replicas, ranks, servers):
    config = configured(NODES | overrides)
    found = place_job(config, described_node(config.cluster))
    assert (found.config.trainer.parallel.replicas, found.ranks) == (replicas, ranks)
    assert ["".join(assignment.devices) for assignment in found.servers] == servers


@pytest.mark.parametrize(
    ("resources", "asked", "gpus"),
    [
        ("GRES=", "", 0),
        ("GRES=gpu:2(IDX:0-1)", "TresPerJob=gres:gpu:6", 2),
        ("GRES=gpu:a100:4(IDX:0,2-4),mps:100(IDX:1)", "", 4),
        ("GRES=shard:3(0/4,3/4),gpu:1g.5gb:1(IDX:5),gpu:h100:2(IDX:10-11)", "", 3),
        ("GRES_IDX=gpu(IDX:0-7)", "", 8),
        ("GRES=gpu:8(IDX:0-7)", "TresPerNode=gres:gpu:2", 2),
        ("GRES=gpu:a100:8(IDX:0-7)", "TresPerNode=gres/gpu:a100:4", 4),
    ],
)
def test_the_gpus_of_an_allocation_are_counted(program, resources, asked, gpus):
    details = f"JobId=7\n     Nodes=n1 CPU_IDs=0-3 Mem=0 {resources}\n   {asked}"
    program("scontrol", f"[ $2 = hostnames ] && echo $3 || echo '{details}'")
    assert allocated_gpus("7") == {"n1": gpus}


@pytest.fixture
def queue(program, environment, tmp_path):
    """The file in which the mock keeps its jobs."""
    program("sbatch", f"echo 42 >> {tmp_path}/queue; echo '42;cluster'")
    program("squeue", f"cat {tmp_path}/queue")
    return tmp_path / "queue"


def test_train_submits_one_job_and_plan_shows_its_script(project, queue, environment, capsys):
    environment["TANDEM_TOKEN"] = "a-secret"
    flags, folder = ["--slurm.trainer_nodes=2", "--slurm.generator_nodes=1"], project.parent / "run" / "slurm"
    assert main(["train", str(project), *flags, "--trainer.parallel.shard=3"]) == 2
    assert "cannot be spread evenly over the 2 nodes" in capsys.readouterr().err
    assert main(["train", str(project), *flags]) == 0
    assert f"Submitted job 42. Its log is {folder}/42.log" in capsys.readouterr().err
    assert load_config(folder / "config.toml") == load_config(project, NODES)
    assert not any("a-secret" in file.read_text() for file in folder.iterdir())
    assert {(folder / name).stat().st_mode & 0o077 for name in ("job.sh", "config.toml")} == {0}
    assert main(["plan", str(project), *flags]) == 0
    assert (folder / "job.sh").read_text() in capsys.readouterr().out
    assert main(["train", str(project), *flags]) == 2
    assert "job 42 is queued or running" in capsys.readouterr().err
    assert queue.read_text() == "42\n"


def test_a_refusal_of_sbatch_is_passed_on(configured, queue, program):
    program("sbatch", "echo 'invalid partition specified' >&2; exit 1")
    with pytest.raises(TandemError, match="sbatch failed: invalid partition"):
        slurm.submit(configured(NODES), [])


def test_restart_applies_until_the_run_has_begun_and_not_after(configured, queue, environment, tmp_path, monkeypatch):
    def flags_of_an_attempt():
        command = shlex.split((tmp_path / "run" / "slurm" / "job.sh").read_text().splitlines()[-1])
        monkeypatch.setattr(sys, "argv", command[3:-1])
        return job.main()

    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.toml").write_text("the earlier run's")
    slurm.submit(configured(NODES), ["--restart"])
    environment["SLURM_JOB_ID"] = "42"
    monkeypatch.setattr(job, "run_job", lambda _, arguments, borrowed: arguments[1:])
    assert flags_of_an_attempt() == flags_of_an_attempt() == ["--restart"]
    (tmp_path / "run" / "config.toml").write_text("the new run's")
    assert flags_of_an_attempt() == []

    environment["SLURM_RESTART_COUNT"] = "1"  # of the user's own script, which repeats its command
    monkeypatch.setattr(slurm.submission, "_run_here", lambda script: None)
    slurm.submit(configured(NODES), ["--restart"])
    assert flags_of_an_attempt() == []
