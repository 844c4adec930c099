"""`make test-slurm`, on nodes with two stand-in GPUs each. A job gets as far as its first call to CUDA."""

import os
import re
import sys

import pytest

from tests.launch.cluster import NODES, running_cluster
from tests.launch.processes import wait_until

pytestmark = pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLURM"), reason="run by `make test-slurm`")

TRAIN = [sys.executable, "-m", "tandem", "train"]
NVIDIA_SMI = "#!/bin/sh\necho '0, GPU-a, 81920'; echo '1, GPU-b, 81920'\n"
CUDA_BUILD = "from tandem.launch import hardware\nhardware._torch_has_cuda = lambda: True\n"


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(gpus=2) as running:
        yield running


@pytest.fixture
def driver(tmp_path):
    """The variables with which Tandem takes the stand-ins for GPUs that it can use."""
    folder = tmp_path / "driver"
    folder.mkdir()
    (folder / "nvidia-smi").write_text(NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    (folder / "sitecustomize.py").write_text(CUDA_BUILD)
    return {name: f"{folder}{os.pathsep}{os.environ.get(name, folder)}" for name in ("PATH", "PYTHONPATH")}


def run_job(cluster, project, allocation, flags, variables):
    """In an allocation with these options or, without any, as a job that Tandem submits. Returns its number and log."""
    salloc = ["salloc", "--nodes=3", *allocation] if allocation else []
    nodes = ["--slurm.trainer_nodes=2", "--slurm.generator_nodes=1"]
    done = cluster.run(*salloc, *TRAIN, project, *nodes, *flags, check=not allocation, **variables)
    assert wait_until(cluster.is_empty)
    folder = project.parent / "run" / "slurm"
    job = (folder / "job-id").read_text().strip()
    return job, done.stderr if allocation else (folder / f"{job}.log").read_text()


@pytest.mark.parametrize(
    ("allocation", "flags", "gpus"),
    [
        ([], [], (2, 2, 2)),  # the script asks for --exclusive alone
        ([], ["--cluster.gpus_per_node=1"], (1, 1, 1)),
        (["--gpus=6"], [], (2, 2, 2)),
        (["--gpus=4"], [], (1, 1, 1)),  # Slurm gives the first node two
        (["--gpus-per-node=2", "--cpus-per-gpu=1"], [], (2, 2, 2)),
    ],
    ids=str,
)
def test_each_step_sees_the_gpus_of_its_node_and_fills_them(cluster, project, driver, allocation, flags, gpus):
    job, log = run_job(cluster, project, allocation, flags, driver)
    assert cluster.gpus_seen(job) == {node: ("0", "0,1")[count - 1] for node, count in zip(NODES, gpus, strict=True)}, (
        log
    )
    reported = re.findall(r"node \d \((n\d).*\) has (\d) GPUs? of 80 GiB, and runs (\d) (rank|server)", log)
    work = zip(NODES, map(str, gpus), ("rank", "rank", "server"), strict=True)
    assert reported == [(node, count, count, kind) for node, count, kind in work], log


def test_a_job_with_gpus_does_not_train_on_its_cpus(cluster, project):
    job, log = run_job(cluster, project, [], [], {"PATH": os.path.defpath})
    assert cluster.job(job)["JobState"] == "FAILED"
    for node in NODES:
        assert re.search(rf"\({node}.*\) can use 0 GPUs, although CUDA_VISIBLE_DEVICES is 0,1", log), log
