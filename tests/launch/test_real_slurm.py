"""`make test-slurm`. It needs root, for the network namespaces and for slurmd."""

import json
import os
import re
import sys
from contextlib import suppress

import psutil
import pytest

import tandem
from tests.launch.cluster import running_cluster
from tests.launch.nodes import GATED_REWARD
from tests.launch.processes import marked, wait_until
from tests.support import write_project

pytestmark = pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLURM"), reason="run by `make test-slurm`")

TRAIN, NODES = [sys.executable, "-m", "tandem", "train"], ["--slurm.trainer_nodes=2", "--slurm.generator_nodes=1"]
STEPS, SECRET = 8, "not-for-any-file"


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture
def project(tmp_path, cluster):
    folder = tmp_path / "it's 100% a $(project) #1"
    folder.mkdir()
    config = write_project(folder)
    (folder / "rewards.py").write_text(GATED_REWARD)
    config.write_text(config.read_text().replace('count_of_a"', 'count_of_a", timeout = 900'))
    yield config
    try:
        assert wait_until(cluster.is_empty, 90), "a job or a process is left"
    finally:
        cluster.run("scancel", "--user=root")
        for log in folder.glob("run/slurm/*.log"):
            print(f"{log.name}:\n{log.read_text()}")


def submit(cluster, project, *flags):
    cluster.run(*TRAIN, project, *NODES, *flags, TANDEM_TOKEN=SECRET)
    return (project.parent / "run" / "slurm" / "job-id").read_text().strip()


def reach(cluster, job, gate):
    wait_until(lambda: not gate.exists() or cluster.job(job)["JobState"] == "FAILED", 600)
    assert not gate.exists()


def release(cluster, job, restarts):
    """Slurm holds a requeued job for two minutes."""
    assert wait_until(lambda: cluster.job(job)["JobState"] == "PENDING", 200)
    assert cluster.job(job)["Restarts"] == str(restarts)
    cluster.run("scontrol", "update", f"job={job}", "StartTime=now")


def outcome(cluster, job):
    wait_until(lambda: cluster.job(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), 600)
    return cluster.job(job)["JobState"]


def gates(project, *steps):
    files = [project.with_name(f"gate-{step}") for step in steps]
    for file in files:
        file.touch()
    return files


def last_checkpoint(run):
    return int(max(run.glob("checkpoints/step-*")).name.removeprefix("step-"))


def test_two_plus_one_nodes_survive_requeues_and_match_one_machine(cluster, project):
    run = project.parent / "run"
    tandem.train(tandem.load_config(project, {"run.steps": STEPS, "trainer.parallel.shard": 2}))
    expected = (run / "model" / "model.safetensors").read_bytes()
    first, second, third = gates(project, 2, 4, 6)
    setup = ["--slurm.setup", json.dumps(['echo "set up for $SLURM_JOB_NAME"']), "--slurm.time=60"]
    comment = ["--slurm.options", json.dumps(["--comment=a'b\\c\"d#e"])]
    job = submit(cluster, project, f"--run.steps={STEPS}", "--trainer.parallel.shard=2", "--restart", *setup, *comment)
    assert cluster.job(job)["Comment"] == "a'b\\c\"d#e"

    reach(cluster, job, first)
    placed = re.findall(r"node \d \((n\d).* runs 1 (rank|server)", (run / "slurm" / f"{job}.log").read_text())
    assert placed == [("n1", "rank"), ("n2", "rank"), ("n3", "server")]
    cluster.run("scancel", "--batch", "--signal=USR1", job)  # as near the time limit
    release(cluster, job, restarts=1)
    assert last_checkpoint(run) == 2

    reach(cluster, job, second)
    cluster.run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    release(cluster, job, restarts=2)
    assert last_checkpoint(run) == 4

    reach(cluster, job, third)
    cluster.run("scontrol", "requeue", job)  # as in a pre-emption with no grace time
    release(cluster, job, restarts=3)
    assert last_checkpoint(run) == 6

    assert outcome(cluster, job) == "COMPLETED"
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["logprob_gap/max"]) for line in lines] == [(step + 1, 0) for step in range(STEPS)]
    assert (run / "model" / "model.safetensors").read_bytes() == expected
    assert [path.name for path in (run / "previous").iterdir()] == ["1"]  # --restart applied once
    assert (run / "slurm" / f"{job}.log").read_text().count("set up for tandem-run") == 4
    saved = tandem.load_config(run / "config.toml")
    assert (saved.generator.urls, saved.cluster.head, saved.cluster.node_rank) == ([], None, None)
    assert not [file for file in run.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_inside_an_allocation(cluster, project):
    cluster.run(
        "salloc", "--nodes=3", "--ntasks-per-node=1", "--time=60", *TRAIN, project, *NODES, "--rollout.max_lag=1"
    )
    run = project.parent / "run"
    assert (run / "model").is_dir()
    assert tandem.load_config(run / "config.toml").trainer.parallel.replicas == 2
    done = cluster.run("salloc", "--nodes=2", *TRAIN, project, *NODES, "--restart", check=False)
    assert done.returncode == 2
    assert "2 + 1 nodes are needed" in done.stderr


def test_an_allocation_that_is_about_to_end_gets_a_checkpoint(cluster, project):
    gates(project, 1)
    done = cluster.run("salloc", "--nodes=1", "--time=2", *TRAIN, project, "--slurm.trainer_nodes=1", check=False)
    assert done.returncode == 1
    assert "the allocation is ending" in done.stderr
    assert last_checkpoint(project.parent / "run") == 1


def test_a_dead_generator_node_ends_the_job_and_is_named(cluster, project):
    (gate,) = gates(project, 1)
    job = submit(cluster, project)
    reach(cluster, job, gate)
    for process in marked(cluster.mark):
        with suppress(psutil.Error):
            if process.environ().get("SLURMD_NODENAME") == "n3":
                process.kill()
    gate.with_suffix(".held").unlink()
    assert outcome(cluster, job) == "FAILED"
    assert re.search(r"server on node 2 \(n3.* is gone", (project.parent / "run" / "slurm" / f"{job}.log").read_text())
    assert last_checkpoint(project.parent / "run") == 2
