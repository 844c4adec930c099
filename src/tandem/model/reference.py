"""The model that the KL penalty keeps the policy close to: the policy as it was before training."""

from typing import Any

from torch import nn

from tandem.model.build import placed_like
from tandem.model.lora import has_adapters
from tandem.model.parallel_policy import ParallelPolicy
from tandem.model.policy import Policy
from tandem.model.sharding.placeholders import copy_modules, lazy_parameter, reader_of
from tandem.model.sharding.weights import ShardedWeights


def reference_for(policy: Policy, model: Any = None, *, offload: bool = False) -> Policy:
    """The reference, in the policy's layout: `model` if given, else the policy with its adapters off, or a copy."""
    return _taken_from(policy, offload) if model is None else placed_like(policy, model, offload)


def _taken_from(policy: Policy, offload: bool) -> Policy:
    model, mode, sharded = policy.model, policy.mode, policy.sharded
    if policy.mesh.divides_weights:
        if has_adapters(model):
            return ParallelPolicy(sharded, mode, adapters=False)
        copy = sharded.empty_copy(policy.mesh)
        copy.fill(sharded.whole, offload=offload)
        return ParallelPolicy(copy, mode)
    # Modules of its own, even where it shares the weights, so that it can run on another thread during an update.
    model = copy_modules(model, lambda _, weight: weight) if has_adapters(model) else frozen_copy(model)
    if policy.mesh.ranks == 1:
        return Policy(model, mode, adapters=False)
    return ParallelPolicy(ShardedWeights(model, policy.mesh), mode, adapters=False)


def frozen_copy(model: Any) -> Any:
    """A copy of the model that takes no gradients. Weights that have not been loaded yet stay so."""

    def copied(_: str, weight: nn.Parameter) -> nn.Parameter:
        read = reader_of(weight)
        return lazy_parameter(weight, read) if read else nn.Parameter(weight.detach().clone(), requires_grad=False)

    return copy_modules(model, copied).requires_grad_(False)
