"""Random routes, and the plainest way to multiply along them."""

import torch

from tandem.kernels.routes import Routes


def random_routes(seed, tokens, k, experts):
    """The later experts are the popular ones, so some get many tiles of routes and some get none."""
    scores = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(seed)) + torch.arange(experts)
    return Routes(scores.topk(k).indices, experts)


def part_of(routes, tokens):
    return Routes(routes.choices[tokens], routes.experts)


def by_copying_experts(x, weight, routes):
    return (weight[routes.choices] @ x[..., None])[..., 0]
