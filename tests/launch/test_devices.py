import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.errors import InputError
from tandem.launch import hardware
from tandem.launch.devices import divide
from tandem.launch.hardware import Hardware

URLS = {"generator.urls": ["http://127.0.0.1:1"]}
SHARED, SEPARATE = {"generator.placement": "shared"}, {"generator.placement": "separate"}
VLLM, HALF = {"generator.engine": "vllm"}, {"cluster.generator_fraction": 0.5}


def on(config, gpus, cores=16):
    machine = Hardware(tuple(gpus), cores, None)
    return divide(config, machine, config.trainer.parallel.processes, tuple(config.generator.urls))


def layout(**degrees):
    return {f"trainer.parallel.{name}": degree for name, degree in degrees.items()}


def servers(**degrees):
    return {f"generator.parallel.{name}": degree for name, degree in degrees.items()}


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        ("0", {}, "shared 0"),
        ("0", HALF, "shared 0"),
        ("0", {"rollout.max_lag": 1}, "shared 0"),
        ("0", VLLM, "shared 0 0"),
        ("67", {}, "separate 6 7"),
        ("31", {"cluster.generator_devices": [0]}, "separate 1 3"),
        ("01", SHARED, "shared 0"),
        ("01", URLS, "attached 0"),
        ("01", layout(shard=2), "shared 01"),
        ("01", layout(shard=2) | VLLM, "shared 01 0 1"),
        ("01234567", {}, "separate 0 1"),
        ("01234567", layout(replicas=7), "separate 0123456 7"),
        ("01234567", layout(shard=4) | HALF | servers(tensor=2), "separate 0123 45 67"),
        ("01234567", layout(shard=4) | HALF | servers(replicas=3), "separate 0123 4 5 6"),
        ("01234567", layout(shard=5) | {"cluster.generator_devices": [2, 4, 5]}, "separate 01367 2 4 5"),
        ("01234567", SEPARATE | servers(replicas=2), "separate 0 6 7"),
        ("0123456789", {"cluster.generator_fraction": 0.3}, "separate 0 7 8 9"),
    ],
)
def test_who_gets_which_gpu(configured, gpus, overrides, expected):
    placement = on(configured(overrides), gpus)
    assignments = ["".join(assignment.devices) for assignment in (placement.trainer, *placement.servers)]
    assert " ".join([placement.generation, *assignments]) == expected


@pytest.mark.parametrize(
    ("overrides", "generation", "threads"),
    [
        ({}, "shared", [None]),
        ({"run.threads": 3}, "shared", [3]),
        (layout(shard=4), "shared", [4]),
        (SEPARATE, "separate", [8, 8]),
        (SEPARATE | {"run.threads": 12}, "separate", [12, 4]),
        (servers(replicas=3), "separate", [4, 4, 4, 4]),
        ({"cluster.generator_fraction": 0.75}, "separate", [4, 12]),
        ({"rollout.max_lag": 1}, "separate", [8, 8]),
        ({"rollout.max_lag": 1} | layout(replicas=16), "shared", [1]),
        (VLLM, "separate", [8, 8]),
    ],
)
def test_the_cores_of_a_cpu_are_shared_out(configured, environment, overrides, generation, threads):
    placement = on(configured(overrides), "")
    assert placement.generation == generation
    assert [assignment.threads for assignment in (placement.trainer, *placement.servers)] == threads


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        ("01", URLS | SHARED, 'placement = "shared" contradicts generator.urls'),
        ("01", URLS | SEPARATE, "contradicts generator.urls"),
        ("01", URLS | {"slurm.generator_nodes": 1}, "slurm.generator_nodes contradicts generator.urls"),
        ("01", {"slurm.generator_nodes": 3} | HALF, "generator_fraction contradicts slurm.generator_nodes"),
        ("01", {"slurm.generator_nodes": 1} | SHARED, "contradicts slurm.generator_nodes"),
        ("01", {"cluster.generator_devices": [1]} | HALF, "contradicts cluster.generator_devices"),
        ("01", HALF | SHARED, "contradicts cluster.generator_fraction"),
        ("67", {"cluster.generator_devices": [6]}, "no device 6.*0 is GPU 6, 1 is GPU 7"),
        ("", {"cluster.generator_devices": [0]}, "no GPU is visible"),
        ("012", {"cluster.generator_devices": [1, 1]}, "repeats"),
        ("01", {"cluster.generator_devices": [0, 1]}, "no GPU for the trainer"),
        ("0", SEPARATE, "needs a second GPU"),
        ("0123", HALF | layout(shard=4), "can have 2 beside the generator's 2. The nearest valid layout is shard = 2"),
        ("0123", layout(replicas=4, shard=2), "nearest valid layout is replicas = 2, shard = 2"),
        ("0123", HALF | servers(tensor=4), "generator.parallel.tensor: .* tensor = 2"),
        ("0123", HALF | servers(replicas=3), "need 3 GPUs, and the generator has 2"),
        ("", SHARED | servers(replicas=3), "has no servers"),
        ("", layout(shard=6) | servers(tensor=4), "6 processes, which 4 does not divide.*tensor = 2"),
        ("", {"trainer.cpu_offload": True}, "needs trainer.parallel.shard"),
    ],
)
def test_what_cannot_run_is_refused(configured, gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        on(configured(overrides), gpus)


@pytest.mark.parametrize(("gpus", "nearest"), [("", "tensor = 3"), ("01", "shard = 2, tensor = 1")])
def test_a_tensor_degree_must_divide_the_heads(configured, gpus, nearest):
    with pytest.raises(InputError, match=f"2 does not divide the 9 heads.*nearest valid layout is {nearest}\\."):
        on(configured(layout(tensor=2), "smollm2-135m"), gpus)


@given(
    st.integers(1, 8),
    st.fixed_dictionaries({name: st.integers(1, 4) for name in ("replicas", "shard", "tensor", "sequence")}),
    st.sampled_from([{}, HALF, SHARED, {"cluster.generator_fraction": 0.1}]),
)
def test_a_suggested_layout_runs_and_no_gpu_has_two_roles(configured, gpus, degrees, overrides):
    names = "abcdefgh"[:gpus]
    try:
        placement = on(configured(layout(**degrees) | overrides), names)
    except InputError as error:
        suggested = str(error).partition("nearest valid layout is")[2]
        degrees |= {name: int(degree) for name, degree in re.findall(r"(\w+) = (\d+)", suggested)}
        placement = on(configured(layout(**degrees) | overrides), names)
    used = [gpu for assignment in (placement.trainer, *placement.servers) for gpu in assignment.devices]
    assert len(used) == len(set(used))
    assert len(placement.trainer.devices) == configured(layout(**degrees)).trainer.parallel.processes


@pytest.mark.parametrize(
    ("visible", "gpus", "gib"),
    [
        (None, ("0", "1", "2"), 24),
        ("2, 0", ("2", "0"), 40),
        ("GPU-bb,GPU-cc33", ("GPU-bb", "GPU-cc33"), 24),
        ("0,7,1", ("0",), 80),
        ("2,-1,0", ("2",), 40),
        ("", (), None),
    ],
)
def test_gpus_are_counted_within_the_visible_ones(program, monkeypatch, visible, gpus, gib):
    program("nvidia-smi", r"printf '0, GPU-aa11, 81920\n1, GPU-bb22, 24576\n2, GPU-cc33, 40960\n'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(hardware, "_torch_has_cuda", lambda: True)
    found = hardware.this_machine()
    assert found.gpus == gpus
    assert gib is None or found.memory == gib * 2**30
    monkeypatch.setattr(hardware, "_torch_has_cuda", lambda: False)
    assert hardware.this_machine().gpus == ()


def test_placing_imports_no_pytorch(configured):
    config = configured(layout(tensor=2)).model_dump()
    script = "import sys, tandem; from tandem.launch import devices, ranks, slurm; import tandem.api\n"
    script += f"devices.place(tandem.load_config({config!r})); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
