"""Nodes on loopback. test_hosts.py puts them on separate hosts."""

import os
import re
import signal

import psutil
import pytest

from tests.launch.nodes import Gate, Nodes
from tests.launch.processes import wait_until

slow = pytest.mark.slow


def test_nodes_in_any_order_train_as_one_machine_and_one_with_another_token_is_kept_out(project, usual_weights):
    with Nodes(project, 2, "--trainer.parallel.shard=2") as nodes:
        stranger = nodes.start(1, TANDEM_TOKEN="another")
        stranger.says("joining the head")
        head = nodes.start(0)
        stranger.ends(2, "has another token. Set TANDEM_TOKEN")
        nodes.start(1).ends(0, "The run has finished")
        head.ends(0, "has no GPU and")
        trained = (project.parent / "run" / "model" / "model.safetensors").read_bytes()
        assert trained == usual_weights(trainer__parallel__shard=2)

        again = [nodes.start(rank) for rank in range(2)]
        again[0].ends(0, "holds a finished run")
        again[1].ends(0)


def test_a_node_that_differs_ends_the_run_on_every_node_and_is_named(project):
    with Nodes(project, 3, "--cluster.generator_nodes=1") as nodes:
        started = [nodes.start(0), nodes.start(1, "--optimizer.lr=1"), nodes.start(2, CUDA_VISIBLE_DEVICES="97,98")]
        for node in started:
            node.ends(2, "differ in optimizer.lr. Run the same command")
            assert "\n  node 1 (" in node.output
            assert "127.0.0.1) can use 0 GPUs, although CUDA_VISIBLE_DEVICES is 97,98" in node.output
    assert not (project.parent / "run").exists()


def test_a_missing_node_is_named(project):
    with Nodes(project, 2, "--cluster.join_timeout=0.5") as nodes:
        nodes.start(0).ends(1, "error: Node 1 of 2 did not join within")
        nodes.start(1).ends(1, f"could not join node 0, the head, at {nodes.head} within 0.5 s")


@slow
def test_two_nodes_with_one_rank_are_named(project):
    with Nodes(project, 3) as nodes:
        started = [nodes.start(0), nodes.start(1), nodes.start(1)]
        wait_until(lambda: not all(node.process.is_alive() for node in started))
        for node in [*started, nodes.start(2)]:
            node.ends(2, "have the same cluster.node_rank")


@slow
def test_a_mistake_that_only_the_head_can_find_ends_every_node(project):
    (project.parent / "rows.jsonl").write_text("{")
    with Nodes(project, 2, "--cluster.generator_nodes=1") as nodes:
        for node in [nodes.start(0), nodes.start(1)]:
            node.ends(2, "rows.jsonl")


@slow
def test_a_server_that_cannot_start_ends_the_run_with_its_last_words(project):
    broken = project.with_name("python")
    broken.write_text('#!/bin/sh\n[ "$2" = -c ] || { echo no such driver; exit 3; }\n')
    broken.chmod(0o755)
    with Nodes(project, 2, "--cluster.generator_nodes=1") as nodes:
        for node in [nodes.start(0), nodes.start(1, f"--generator.python={broken}")]:
            node.ends(1, "The server on node 1 (")
            assert "    no such driver" in node.output


@slow
def test_a_signal_to_any_trainer_node_saves_the_run_and_a_lost_one_is_named(project):
    first = Gate(project, 1)
    second = Gate(project, 2)
    with Nodes(project, 2, "--trainer.parallel.shard=4") as nodes:
        head = nodes.start(0)
        other = nodes.start(1)
        first.reached_by(head)
        other.process.terminate()
        head.ends(1, "The run is saved at step 1")
        other.ends(1, "From the head: It was interrupted by SIGTERM")

        head = nodes.start(0)
        other = nodes.start(1)
        second.reached_by(head)
        other.process.kill()
        head.ends(1, "died, or its machine cannot be reached")
        assert re.match(r"error: Rank [23] on node 1 \(", head.output.splitlines()[-1])


@slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_is_named(project, frozen):
    gate = Gate(project, 1)
    with Nodes(project, 2, "--cluster.rank_timeout=15") as nodes:
        started = [nodes.start(0), nodes.start(1)]
        gate.reached_by(started[0])
        process = psutil.Process(started[frozen].process.pid)
        os.kill((process.children(recursive=True)[-1] if frozen else process).pid, signal.SIGSTOP)
        gate.open()
        for node in started if frozen else started[1:]:
            node.ends(1, "is frozen, and has not answered for 15 s")
            assert f"Rank {frozen}" in node.output.splitlines()[-1]
