"""The optimizer where the weights stay in host memory and the model computes on another device."""

import copy

import pytest
import torch

from tandem.config.schema import OptimizerConfig
from tandem.model.sharding.weights import ShardedWeights
from tandem.ranks.mesh import Mesh
from tandem.trainer.optimizer import Optimizer
from tests.support import tiny_model


class DeviceKernels:
    """Like the GPU's kernels, these cannot read host memory."""

    def __getattr__(self, name):
        pytest.fail(f"the device's {name} was asked to work on host memory")


def test_offloaded_weights_take_pytorchs_steps_without_the_devices_kernels():
    model = tiny_model()
    plain = copy.deepcopy(model)
    config = OptimizerConfig(lr=1e-2, weight_decay=0.0, max_grad_norm=0.5)
    weights = ShardedWeights(model, Mesh(device=torch.device("meta")))
    optimizer = Optimizer(weights, DeviceKernels(), config, total_updates=2)
    expected = torch.optim.AdamW(plain.parameters(), 1e-2, (config.beta1, config.beta2), config.eps, weight_decay=0.0)

    for _ in range(2):
        optimizer.zero_gradients()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = ours.grad.normal_().clone()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert optimizer.finish_gradients() == pytest.approx(float(norm), rel=1e-5)
        optimizer.step()
        expected.step()
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), atol=1e-6, rtol=0)
