"""What the simulation has to assume about CUDA, on a real GPU. `make gpu-check` covers the kernels and whole runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no CUDA")]

NO_GPU = 77
PRELUDE = f"""
import sys, torch
from tandem.kernels.graphs import Graphs, first_wait
if not torch.cuda.is_available():
    sys.exit({NO_GPU})
cuda = torch.device("cuda")
"""


def run_on_the_gpu(script):
    """In a process of its own, because conftest.py hides the GPU from this one."""
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["CUDA_VISIBLE_DEVICES"] = variables["TANDEM_TEST_GPU"]
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=variables, capture_output=True, text=True)
    if done.returncode == NO_GPU:
        pytest.skip("there is no GPU")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_wait_that_is_no_operation_is_seen_through_cudas_own_warning():
    script = """
x = torch.ones(4, device=cuda)
print(first_wait(lambda: x * 2, cuda))
print(first_wait(torch.cuda.current_stream().synchronize, cuda))
"""
    assert run_on_the_gpu(script) == ["None", "one of its operations"]


def test_a_captured_step_runs_once_and_each_replay_reads_its_inputs_anew():
    script = """
x = torch.ones(1, device=cuda)
total = torch.zeros(1, device=cuda)
replay = Graphs(cuda).run_and_capture(lambda: total.add_(x))
print(total.item())
x.fill_(5)
replay()
print(total.item())
"""
    assert run_on_the_gpu(script) == ["1.0", "6.0"]


def test_the_caches_budget_is_most_of_what_is_free_and_can_be_allocated():
    script = """
from tandem.config.generator import GeneratorConfig
from tandem.kernels import PAGE_SIZE
from tests.support import engine_of, policy_of, tiny_model
model = tiny_model(hidden_size=768, num_key_value_heads=6, num_hidden_layers=8).cuda()
decoder = engine_of(policy_of(model, kernels="stock")).decoder
size = decoder.pages_in(decoder.budget(GeneratorConfig())) * PAGE_SIZE * decoder.row_bytes
free = torch.cuda.mem_get_info()[0]
print(torch.empty(size, dtype=torch.uint8, device=cuda).nbytes / free)
"""
    assert 0.5 < float(run_on_the_gpu(script)[-1]) < 1
