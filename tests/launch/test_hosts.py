"""Clusters of separate hosts, each of which resolves its own name to 127.0.1.1, with no variable for an interface."""

import json

import psutil
import pytest

from tests.launch import hosts
from tests.launch.nodes import TOKEN, Gate, Nodes
from tests.launch.processes import wait_until

pytestmark = pytest.mark.slow

SHARDS = "--trainer.parallel.shard=2"


@pytest.fixture
def network(monkeypatch):
    if not hosts.are_possible():
        pytest.skip("needs root, iproute2 and network namespaces")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    with hosts.network_of("node0", "node1", "node2") as made:
        yield made


def trained(project):
    return (project.parent / "run" / "model" / "model.safetensors").read_bytes()


def test_two_plus_one_match_one_machine_through_the_loss_of_the_generator_and_of_the_run(
    project, network, usual_weights
):
    first = Gate(project, 1)
    second = Gate(project, 3)
    flags = [SHARDS, "--cluster.generator_nodes=1", "--run.steps=5", "--run.checkpoint_every=2", "--rollout.max_lag=1"]
    with Nodes(project, 3, *flags, hosts=network) as nodes:
        generator, trainer, head = (nodes.start(rank) for rank in (2, 1, 0))
        first.reached_by(head)
        assert "node 2 (node2, 192.0.2.3) has no GPU" in head.output
        generator.process.kill()
        head.says("has left. Run its command again")
        first.open()
        head.says("The server on node 2")
        generator = nodes.start(2)
        second.reached_by(head)
        assert "is back" in head.output

        head.process.kill()
        for node in (trainer, generator):
            node.ends(1, "The head at node0:29400 has died")
        nodes.assert_all_gone()
        started = [nodes.start(rank) for rank in range(3)]
        for node in started:
            node.ends(0)
        assert "Continuing the run" in started[0].output

    run = project.parent / "run"
    assert trained(project) == usual_weights(trainer__parallel__shard=2, run__steps=5, rollout__max_lag=1)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["servers"]) for line in lines] == [(step, 1) for step in range(1, 6)]
    assert not [file for file in project.parent.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_a_server_that_dies_during_an_evaluation_is_started_again(project, network, usual_weights):
    """Its second source is sampled after the reward of the first."""
    gate = Gate(project, 0)
    sources = json.dumps([{"source": str(project.with_name("rows.jsonl")), "name": name} for name in "ab"])
    flags = ["--cluster.generator_nodes=1", f"--data.eval={sources}", "--generator.weight_sync=broadcast"]
    with Nodes(project, 2, *flags, hosts=network) as nodes:
        head = nodes.start(0)
        generator = nodes.start(1)
        gate.reached_by(head)
        psutil.Process(generator.process.pid).children(recursive=True)[-1].kill()
        generator.says("has ended:")
        gate.open()
        head.ends(0)
        generator.ends(0)
    assert trained(project) == usual_weights()


def torchrun(nodes, rank, count, *flags):
    where = [f"--nnodes={count}", f"--node-rank={rank}", "--master-addr=node0", "--master-port=29500"]
    return nodes.start_module(rank, "torch.distributed.run", *where, "-m", "tandem", "train", nodes.project, *flags)


@pytest.mark.parametrize("generator_nodes", [0, 1])
def test_under_torchrun(project, network, usual_weights, generator_nodes):
    count = 2 + generator_nodes
    with Nodes(project, count, hosts=network) as nodes:
        flags = [SHARDS, f"--cluster.generator_nodes={generator_nodes}"]
        for node in [torchrun(nodes, rank, count, *flags) for rank in range(count)]:
            node.ends(0)
    assert trained(project) == usual_weights(trainer__parallel__shard=2)


def test_a_node_with_a_run_folder_of_its_own_is_named(project, network):
    (project.parent / "run").mkdir()
    network[1].run("mount", "-t", "tmpfs", "none", project.parent / "run")
    with Nodes(project, 2, hosts=network) as nodes:
        impatient = {hosts.SHORT_WAIT: "tandem.launch.preflight.SECONDS_TO_APPEAR"}
        for node in [nodes.start(0), nodes.start(1, **impatient)]:
            node.ends(2, "node 1 (node1, 192.0.2.2) does not see the run folder")


def test_the_wrong_interface_is_named(project, network):
    with Nodes(project, 2, hosts=network) as nodes:
        impatient = {hosts.SHORT_WAIT: "tandem.launch.watchdog.SECONDS_TO_LEAVE"}  # rank 0 is stuck in native code
        started = [nodes.start(0, **impatient), nodes.start(1, GLOO_SOCKET_IFNAME="ib9")]
        wait_until(lambda: not any(node.process.is_alive() for node in started))
        for node in started:
            assert node.process.exitcode == 1
            assert "Rank 1 on node 1 (node1, 192.0.2.2) failed: The ranks could not run a first" in node.output
            assert "name the right interface in GLOO_SOCKET_IFNAME" in node.output
