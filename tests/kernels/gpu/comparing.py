import pytest
import torch

from tandem.kernels import gpu, stock
from tests.support import relative_error

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 1.2e-2}  # a few roundings of 2**-9 each


def compare(name, arguments, dtype, kernels=gpu, reference=None):
    """The result and every gradient, against PyTorch in float64."""
    results = []
    for function, exact in ((getattr(kernels, name), False), (reference or getattr(stock, name), True)):
        leaves = {
            index: (argument.double() if exact else argument).detach().requires_grad_()
            for index, argument in enumerate(arguments)
            if isinstance(argument, torch.Tensor) and argument.is_floating_point()
        }
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16 and not exact):
            output = function(*(leaves[i].clone() if i in leaves else value for i, value in enumerate(arguments)))
        incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(output)
        results.append([output.detach(), *torch.autograd.grad(output, list(leaves.values()), incoming)])
    assert results[0][0].dtype == (torch.float32 if name.startswith("token_") else dtype)
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape and relative_error(actual, expected) < TOLERANCE[dtype]
