import pytest
import torch

from tandem.kernels import cpu
from tandem.kernels.cpu.memory import MemoryPool
from tandem.kernels.cpu.tape import Tape
from tandem.system.threads import threads


@pytest.fixture(autouse=True)
def _as_in_decoding():
    with torch.inference_mode():
        torch.manual_seed(0)
        yield


def layers(x, weight, count):
    for _ in range(count):
        total = torch.tensor([1.0]).add_(x[0, :1])  # a constant that is changed in place
        y = cpu.linear(cpu.norm(x, weight[0], None, 1e-5, False), weight, None)
        x = torch.cat([y[:, 20:], -x.T[:20].T.contiguous()], dim=1) * total + (y > 0).to(x.dtype)
    return x


@pytest.mark.parametrize("count", [1, 3])
def test_tapes_that_share_a_pool_follow_their_inputs(count):
    pool, weight, inputs = MemoryPool(chunk=8192), torch.randn(100, 100), [torch.randn(rows, 100) for rows in (3, 70)]
    with threads(count):
        tapes = [Tape(lambda x=x: layers(x, weight, 3), pool) for x in inputs]
        for tape, x in [*zip(tapes, inputs, strict=True)] * 3:
            x.normal_()
            assert tape.obstacle is None and torch.equal(tape.replay(), layers(x, weight, 3))


def test_a_deep_pass_reuses_its_memory():
    x, weight, pools = torch.randn(70, 100), torch.randn(100, 100), {}
    for count in (2, 40):
        pools[count] = MemoryPool(chunk=1 << 19)
        Tape(lambda count=count: layers(x, weight, count), pools[count])
    assert len(pools[40].chunks) == len(pools[2].chunks) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x * float(x[0]),
        lambda x, _: x if x[0] > 0 else -x,
        lambda x, _: x * x.tolist()[0],
        lambda x, _: x * float(x.numpy()[0]),
        lambda x, _: x[x > 0],
        lambda x, _: x[torch.where(x > 0)],
        lambda x, _: x.narrow(0, x[0].long(), 1),
        lambda x, kept: kept.append(x + 1) or x,
    ],
)
def test_a_pass_that_depends_on_values_is_not_replayed_but_its_result_is_right(function):
    x, kept = torch.tensor([1.0, -2.0, 3.0]), []
    tape = Tape(lambda: function(x, kept), MemoryPool())
    assert tape.obstacle and torch.equal(tape.result, function(x, []))
