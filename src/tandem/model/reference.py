"""The model that the KL penalty keeps the policy close to: the policy as it was before training."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tandem.model.lora import has_adapters
from tandem.model.policy import Policy
from tandem.rollout import Group


class Reference:
    def __init__(self, policy: Policy) -> None:
        self.is_base = has_adapters(policy.model) and _adapters_hold_all_changes(policy.model)
        self.policy = policy if self.is_base else policy.frozen_copy()

    def annotate(self, groups: Sequence[Group], temperature: float, budget: int) -> None:
        """Give each sample its reference log-probabilities."""
        with self.policy.model.disable_adapter() if self.is_base else nullcontext():
            logprobs = self.policy.sample_logprobs(groups, temperature, budget)
        for sample, values in logprobs.items():
            sample.reference_logprobs = values


@torch.no_grad()
def _adapters_hold_all_changes(model: Any) -> bool:
    """Whether switching the adapters off gives the starting model: they start as no change, and train no base weight."""
    config = model.active_peft_config
    untrained = not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    return untrained and getattr(config, "bias", "none") == "none"
