"""The model that the KL penalty keeps the policy close to: the policy as it was before training."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tandem.model.build import placed_like
from tandem.model.lora import has_adapters
from tandem.model.policy import Policy
from tandem.model.sharding.hollow import hollow_like, reader_of, twin
from tandem.model.sharding.policy import ParallelPolicy
from tandem.model.sharding.spread import Spread
from tandem.types import Group


class Reference:
    def __init__(self, policy: Policy, model: Any = None, *, offload: bool = False) -> None:
        """Without a `model` of its own, it is the policy with its adapters off, or else a copy of the policy."""
        self.policy = _taken_from(policy, offload) if model is None else placed_like(policy, model, offload)

    def annotate(self, groups: Sequence[Group], temperature: float, budget: int) -> None:
        """Give each sample its reference log-probabilities."""
        for sample, values in self.policy.sample_logprobs(groups, temperature, budget).items():
            sample.reference_logprobs = values


def _taken_from(policy: Policy, offload: bool) -> Policy:
    model, mode, spread = policy.model, policy.mode, policy.spread
    if policy.mesh.divides_weights:
        if has_adapters(model):
            return ParallelPolicy(spread, mode, adapters=False)
        copy = spread.hollow_copy(policy.mesh)
        copy.fill(spread.whole, offload=offload)
        return ParallelPolicy(copy, mode)
    # Modules of its own, even where it shares the weights, so that it can run on another thread during an update.
    model = twin(model, lambda _, weight: weight) if has_adapters(model) else frozen_copy(model)
    if policy.mesh.ranks == 1:
        return Policy(model, mode, adapters=False)
    return ParallelPolicy(Spread(model, policy.mesh), mode, adapters=False)


def frozen_copy(model: Any) -> Any:
    """Weights that have not been loaded yet stay so."""

    def copied(_: str, weight: nn.Parameter) -> nn.Parameter:
        read = reader_of(weight)
        return hollow_like(weight, read) if read else nn.Parameter(weight.detach().clone(), requires_grad=False)

    return twin(model, copied).requires_grad_(False)
