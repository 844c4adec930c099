"""The model that the KL penalty keeps the policy close to: the policy as it was before training."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from tandem.model.lora import has_adapters
from tandem.model.policy import Policy
from tandem.rollout import Group


class Reference:
    def __init__(self, policy: Policy, model: Any = None) -> None:
        """Without a `model` of its own, it is the policy with its adapters off, or else a copy of the policy."""
        self.is_base = model is None and has_adapters(policy.model)
        self.policy = (
            policy if self.is_base else Policy(frozen_copy(policy.model) if model is None else model, policy.mode)
        )

    def annotate(self, groups: Sequence[Group], temperature: float, budget: int) -> None:
        """Give each sample its reference log-probabilities."""
        with self.policy.model.disable_adapter() if self.is_base else nullcontext():
            logprobs = self.policy.sample_logprobs(groups, temperature, budget)
        for sample, values in logprobs.items():
            sample.reference_logprobs = values


def frozen_copy(model: Any) -> Any:
    return copy.deepcopy(model).requires_grad_(False)
