"""What a decode step costs on the pretended GPU."""

import pytest
import torch

from tandem.types import Tokens
from tests.pretended import run

BRIEF = {"rollout.prompts_per_step": 2, "rollout.max_new_tokens": 3}


def launches_in(counts, kernel):
    return sum(count for name, count in counts.launches.items() if kernel in name)


@pytest.mark.slow
def test_a_step_of_qwen3_takes_at_most_400_launches_and_is_captured_for_the_first_two_batches_only():
    report = run.count("qwen3-1.7b", BRIEF | {"run.steps": 3})
    assert len(report.sections["graph"]) == 2
    for step in report.sections["graph"]:
        assert step.launches.total() <= 400 and not step.waits
        assert launches_in(step, "_matmul") == 4 * 28 + 1 and launches_in(step, "merge_segments") == 28


@pytest.mark.slow
def test_the_host_never_waits_for_the_whole_device_between_bursts():
    def waits(tokens):
        settings = {"rollout.prompts_per_step": 5, "rollout.max_new_tokens": tokens, "run.steps": 1}
        report = run.count("qwen3-0.6b", settings, prompt_tokens=70, num_hidden_layers=1)
        (step,) = report.sections["graph"]
        assert launches_in(step, "attention_forward.attend") == 2 and not step.waits  # the prompts, and then the rest
        return report.sections["generation"][0].waits

    assert waits(3) == waits(40)


def decodes_before_a_large_product(capability):
    from tandem.kernels import gpu
    from tandem.kernels.compact import compact
    from tests.kernels.formats import in_fewer_bits
    from tests.pretended.cuda import pretend

    weight = compact(in_fewer_bits(torch.zeros(8, 64), "nf4"))
    with pretend(run.Gpu(8, capability)).counting("product") as counts:
        gpu.linear(torch.empty(300, 64, device="cuda"), weight.to("cuda"), None)
    return launches_in(counts, "_decode")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "expected"), [((9, 0), 1), ((8, 9), 0), ((12, 0), 0)])
def test_a_quantized_matrix_is_decoded_first_only_where_that_keeps_the_bits(capability, expected):
    assert run.in_a_fork(decodes_before_a_large_product, capability) == expected


@pytest.mark.slow
def test_a_tensor_parallel_server_has_graphs_and_rounds_no_weight_in_them(tmp_path):
    file = run.write_config(tmp_path, "qwen3-1.7b", BRIEF | {"generator.parallel.tensor": 2}, num_hidden_layers=2)
    (step,) = run.in_a_fork(run.serve, file, run.Gpu()).sections["graph"]
    assert not step.waits and step.traffic["cast"] < 1e6


def captures_around_an_update(file, gpu):
    """How many graphs a server has captured before new weights arrive, and after."""
    from tandem import load_config
    from tandem.servers.serve import messages
    from tandem.servers.serve.worker import ServerWorker
    from tandem.types import Request, Sampling
    from tests.pretended.cuda import pretend

    device = pretend(gpu)
    worker = ServerWorker(load_config(file))
    engine = worker._model.engine
    device.sections.pop("graph", None)  # those of the start-up check
    captures = []
    for version in "12":
        engine.add(Request(Tokens([5, 6]), 2, 0, Sampling(3)))
        while engine.busy:
            engine.step()
        captures.append(len(device.sections["graph"]))
        worker.begin_update(messages.Update(version=version))
    return captures


@pytest.mark.slow
@pytest.mark.parametrize(("memory_gb", "expected"), [(80, [1, 1]), (6, [1, 2])])
def test_a_server_keeps_its_graphs_if_it_has_room_for_the_weights_that_arrive(tmp_path, memory_gb, expected):
    file = run.write_config(tmp_path, "qwen3-1.7b", BRIEF, num_hidden_layers=1)
    assert run.in_a_fork(captures_around_an_update, file, run.Gpu(memory_gb)) == expected
