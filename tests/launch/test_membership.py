"""How a machine learns its place in a cluster, and what the head makes of the nodes' reports."""

from dataclasses import replace

import pytest

from tandem.errors import InputError
from tandem.launch import preflight
from tandem.launch.cluster.membership import Membership
from tandem.launch.cluster.placement import place_job
from tandem.launch.hardware import Hardware
from tandem.launch.preflight import NodeReport

KEYS = {"nodes": 3, "head": "node0:1234", "node_rank": 2}
KUBEFLOW = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "node0", "PET_MASTER_PORT": "1234"}
POD = {"RANK": "2", "WORLD_SIZE": "24", "MASTER_ADDR": "node0", "MASTER_PORT": "1234"}
SKYPILOT = {"SKYPILOT_NODE_IPS": "node0\nnode1\nnode2", "SKYPILOT_NODE_RANK": "2", "SKYPILOT_NUM_NODES": "3"}
TORCHRUN = POD | {"RANK": "8", "WORLD_SIZE": "12", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4"}


@pytest.fixture
def find(environment, configured):
    def found(variables, keys, overrides=None):
        environment.update({"TANDEM_TOKEN": "secret"} | variables)
        return Membership.find(configured({"cluster": keys} | (overrides or {})))

    return found


@pytest.mark.parametrize(
    ("variables", "keys", "rank", "address"),
    [
        ({}, KEYS, 2, "node0:1234"),
        ({}, KEYS | {"head": "[fd00::1]"}, 2, "[fd00::1]:29400"),
        ({"TANDEM_TOKEN": ""}, KEYS | {"head": "127.0.0.1:9"}, 2, "127.0.0.1:9"),
        (KUBEFLOW, {}, 2, "node0:1234"),
        (KUBEFLOW | POD, {}, 2, "node0:1234"),
        (KUBEFLOW | {"PET_NNODES": "3:3"}, {"node_rank": 0}, 0, "node0:1234"),
        (SKYPILOT, {}, 2, "node0:29400"),
        (SKYPILOT, {"head": "other:5"}, 2, "other:5"),
        (TORCHRUN, {"generator_nodes": 1}, 2, "node0:1234"),
    ],
)
def test_the_keys_come_from_the_config_or_the_platform(find, variables, keys, rank, address):
    found = find(variables, keys)
    assert (found.config.cluster.nodes, found.rank, found.address) == (3, rank, address)
    assert found.config.cluster.node_rank == keys.get("node_rank")  # or the saved config would be one node's


@pytest.mark.parametrize(
    ("variables", "keys"),
    [
        ({}, {}),
        ({}, {"nodes": 4}),  # for `tandem plan`
        (SKYPILOT, {"nodes": 1}),
        (KUBEFLOW | {"PET_NNODES": "1"}, {}),
        (TORCHRUN | KUBEFLOW, {}),
        (KUBEFLOW | POD | {"TANDEM_TOKEN": ""}, {}),
    ],
)
def test_one_machine_and_a_launchers_own_ranks_are_no_cluster(find, variables, keys):
    assert find(variables, keys) is None


def test_under_torchrun_the_trainer_nodes_get_its_number_of_ranks(find):
    found = find(TORCHRUN | {"RANK": "9", "LOCAL_RANK": "1", "ACCELERATE_USE_FSDP": "true"}, {"generator_nodes": 1})
    assert (found.config.trainer.parallel.shard, found.rank, found.is_spare) == (8, 2, True)


@pytest.mark.parametrize(
    ("variables", "keys", "message"),
    [
        ({"TANDEM_TOKEN": ""}, KEYS, "needs a token"),
        ({}, {"generator_nodes": 1}, "cluster.nodes: is required"),
        ({}, {"nodes": 3, "node_rank": 1}, "cluster.head: is required"),
        ({}, {"nodes": 3, "head": "node0"}, "cluster.node_rank"),
        ({}, KEYS | {"node_rank": 3}, "from 0 to 2"),
        ({}, KEYS | {"generator_nodes": 3}, "leaves no node to train"),
        ({}, KEYS | {"head": "http://node0:1"}, "cluster.head"),
        ({}, KEYS | {"head": "0.0.0.0:1"}, "cluster.head"),
        ({}, KEYS | {"head": "node0:70000"}, "cluster.head"),
        (SKYPILOT, {"nodes": 2}, "it is 2, and SkyPilot has 3"),
        (KUBEFLOW | {"PET_NNODES": "2:4"}, {}, "one fixed number"),
    ],
)
def test_keys_that_make_no_cluster_are_refused(find, variables, keys, message):
    with pytest.raises(InputError, match=message):
        find(variables, keys)


def test_slurm_and_the_keys_do_not_mix(find):
    with pytest.raises(InputError, match=r"cluster.head: \[slurm\] decides"):
        find({}, {"head": "node0"}, {"slurm": {}})


def test_the_keys_place_a_run_as_slurm_does(configured):
    node = Hardware(tuple("0123"), 8, None)
    ours = place_job(configured({"cluster.nodes": 3, "cluster.generator_nodes": 1}), node)
    slurms = place_job(configured({"slurm.trainer_nodes": 2, "slurm.generator_nodes": 1}), node)
    assert (ours.config.trainer.parallel.replicas, ours.ranks, len(ours.servers)) == (8, 4, 4)
    assert replace(ours, config=None) == replace(slurms, config=None)


SOUND = NodeReport("a", ["0", "1"], 8, 80 * 2**30, {"torch": "2.13.0"}, [], {"optimizer.lr": "1"})


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"hostname": "b", "cores": 4}, None),
        ({"versions": {"torch": "2.12.1"}}, "node 1 has torch 2.12.1, and node 0 has torch 2.13.0."),
        ({"settings": {"optimizer.lr": "2", "lora.rank": "8"}}, "node 1 and node 0 differ in lora.rank, optimizer.lr."),
        ({"gpus": []}, "node 1 has no GPU and 8 cores, and node 0 has 2 GPUs of 80 GiB."),
        ({"problems": ["is on fire."]}, "node 1 is on fire."),
    ],
)
def test_a_node_that_differs_is_named(change, fault):
    found = preflight.faults({"node 0": SOUND, "node 1": replace(SOUND, **change), "node 2": SOUND})
    assert [line[: len(fault or "")] for line in found] == [fault] * bool(fault)


@pytest.mark.parametrize(
    ("visible", "wanted", "problem"),
    [
        ("", None, None),
        ("0,1", 0, None),
        ("0,1", None, "can use 0 GPUs, although CUDA_VISIBLE_DEVICES is 0,1."),
        ("", 8, "can use 0 GPUs, although cluster.gpus_per_node is 8."),
    ],
)
def test_gpus_that_were_asked_for_must_be_there(monkeypatch, visible, wanted, problem):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(preflight, "this_machine", lambda: Hardware((), 2, None))
    found = preflight.inspect_node(None, wanted).problems
    assert [line[: len(problem or "")] for line in found] == [problem] * bool(problem)


def test_the_run_folder_must_be_shared_and_the_check_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "SECONDS_TO_APPEAR", 0)
    with preflight.marker_in(tmp_path / "run") as marker:
        assert preflight.inspect_node(marker).problems == []
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "run").mkdir()  # as on a disk of the node's own
    assert preflight.inspect_node(marker).problems[0].startswith(f"does not see the run folder, {tmp_path}/run.")
