"""The pretended GPU counts what it should, and refuses what a real one would."""

import pytest
import torch

from tests.pretended.cuda import pretend
from tests.pretended.device import CONTEXT, GIB, Gpu
from tests.pretended.run import in_a_fork

pytestmark = pytest.mark.slow


def count_some_work():
    device = pretend(Gpu(2))
    weight = torch.empty(1024, 1024, device="cuda", requires_grad=True)
    with device.counting("forward") as forward:
        total = (torch.empty(256, 1024, device="cuda") @ weight).exp().sum()
    assert forward.launches == {"mm": 1, "exp": 1, "sum": 1} and not forward.waits
    assert forward.traffic == {"exp": 2 * 2**20, "sum": 2**20 + 4}
    assert (forward.before, forward.peak) == (CONTEXT + 4 * 2**20, CONTEXT + 7 * 2**20)
    with device.counting("backward") as backward:
        total.backward()
        total.item()
    assert backward.launches["mm"] == 1 and backward.waits.total() == 1
    assert device.allocated == 8 * 2**20 + 512

    graph = torch.cuda.CUDAGraph()
    with device.counting("replays") as replays, torch.no_grad():
        with torch.cuda.graph(graph):
            weight.add_(weight * 2)
        graph.replay()
        graph.replay()
    assert replays.launches == {"mul": 2, "add": 2}
    assert device.allocated == 12 * 2**20 + 512  # the graph keeps the room for its product


def make_mistakes():
    from tandem.kernels import gpu

    pretend(Gpu(2))
    there = torch.empty(4, 4, device="cuda")
    for mix_up in (torch.add, torch.mm, lambda x, weight: gpu.linear(x, weight, None)):
        with pytest.raises(RuntimeError, match="same device"):
            mix_up(there, torch.empty(4, 4))
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 * GIB - CONTEXT, dtype=torch.uint8, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        there.tolist()


@pytest.mark.parametrize("check", [count_some_work, make_mistakes])
def test_the_pretended_gpu(check):
    in_a_fork(check)
