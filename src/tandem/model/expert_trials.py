"""What the start-up check on a GPU does for a mixture of experts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tandem.kernels import Kernels, stock
from tandem.kernels.routes import Routes
from tandem.model.exact.experts import experts_of

TOKENS = 600  # enough for the tiles of training
EXPERTS = 7
CHOICES = 2
WIDTH = 64


@contextmanager
def fixed_routing(model: Any) -> Iterator[None]:
    """Send every token to the same experts, in equal parts.

    Rounding sends a few tokens to other experts than in float32. That is no fault, but it changes more than most do.
    """

    def reroute(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if len(inputs) != 3:
            return None
        x, choices, weights = inputs
        k = choices.shape[1]
        return x, torch.arange(k, device=x.device).expand_as(choices), torch.full_like(weights, 1 / k)

    with ExitStack() as hooks:
        for _, experts in experts_of(model):
            hooks.enter_context(experts.register_forward_pre_hook(reroute))
        yield


def small_mixture(kernels: Kernels, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Run random experts on random routes, for a model's own are too large to have their gradients compared.

    Returns the results by what a message calls them. On `stock` they are the plainest to compute.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = (TOKENS, 1, WIDTH), (EXPERTS, WIDTH, WIDTH), (TOKENS, CHOICES)
    x, stack, weights = (torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes)
    routes = Routes(torch.rand(TOKENS, EXPERTS, generator=generator).topk(CHOICES).indices.to(device), EXPERTS)
    routes = replace(routes, resident=kernels is stock)
    with torch.enable_grad():
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            inner = kernels.expert_linear(x, stack, routes)
            output = kernels.weighted_sum(kernels.expert_linear(inner, stack, routes), weights)
        gradients = torch.autograd.grad(output.float().square().sum(), [x, stack, weights])
    names = "experts' outputs", "gradients through experts", "experts' gradients", "routers' gradients"
    return dict(zip(names, [output.detach(), *gradients], strict=True))
