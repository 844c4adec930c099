"""What a decode step costs on the pretended GPU."""

import pytest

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
def test_a_tensor_parallel_server_has_graphs_and_rounds_no_weight_in_them(tmp_path):
    file = run.write_config(tmp_path, "qwen3-1.7b", BRIEF | {"generator.parallel.tensor": 2}, num_hidden_layers=2)
    (step,) = run.in_a_fork(run.serve, file, run.Gpu()).sections["graph"]
    assert not step.waits and step.traffic["cast"] < 1e6
