"""The losses. Each is a sum over tokens with a denominator that is fixed for the whole batch.

So any division into micro-batches gives the same gradient, and a skipped sample still counts in the denominator.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.config.schema import AlgorithmConfig

LOG_RATIO_LIMIT = 20.0  # clamped before the exponential; after it, the gradient would already be NaN
CISPO_CAP = 5.0


@dataclass(frozen=True)
class LossInputs:
    """Tensors are [samples, tokens], and `advantages` is [samples, 1]."""

    logprobs: Tensor
    old_logprobs: Tensor  # under the weights that sampled
    reference_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor
    mismatch_weights: Tensor | None = None  # where the generator did not sample from exactly `old_logprobs`
    episode_lengths: Tensor | None = None  # [samples, 1]; where a row is one fork of an episode, the tokens of all


@dataclass(frozen=True)
class UpdateSize:
    """The batch's totals, divided by its number of updates."""

    samples: float
    tokens: float
    max_new_tokens: int


def policy_loss(inputs: LossInputs, size: UpdateSize, config: AlgorithmConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """These samples' share of the update's loss, and [samples, tokens] values for the metrics to average."""
    mask, lengths = inputs.mask, inputs.mask.sum(1, keepdim=True).clamp(min=1)
    token_log_ratio = _log_ratio(inputs.logprobs, inputs.old_logprobs, mask)
    by_sequence = config.importance_sampling_level == "sequence"
    ratio = (token_log_ratio.sum(1, keepdim=True) / lengths if by_sequence else token_log_ratio).exp()

    objective = {"cispo": _cispo, "sapo": _sapo}.get(config.loss, _clipped)
    gains, statistics = objective(ratio.expand_as(mask), inputs, config)
    losses = -gains if inputs.mismatch_weights is None else -gains * inputs.mismatch_weights
    if inputs.reference_logprobs is not None:
        difference = _log_ratio(inputs.reference_logprobs, inputs.logprobs, mask)
        kl = difference.expm1() - difference
        statistics["kl"] = kl * token_log_ratio.exp() if config.use_bias_correction_kl else kl
        losses = losses + config.beta * statistics["kl"]

    if config.loss in ("grpo", "sapo"):
        whole = lengths if inputs.episode_lengths is None else inputs.episode_lengths.clamp(min=1)
        losses = losses / (whole.to(losses.dtype) * size.samples)
    else:
        losses = losses / (size.samples * size.max_new_tokens if config.loss == "dr_grpo" else size.tokens)
    return losses[mask].sum(), {name: values.detach() * mask for name, values in statistics.items()}


def mismatch_weights(trainer: Tensor, generator: Tensor, mask: Tensor, config: AlgorithmConfig) -> Tensor | None:
    """Importance sampling, from the two sides' log-probabilities under the same weights."""
    if config.mismatch_correction == "none":
        return None
    level, _, excess = config.mismatch_correction.partition("_")
    log_ratio = _log_ratio(trainer, generator, mask)
    weights = (log_ratio.sum(1, keepdim=True) if level == "sequence" else log_ratio).exp()
    return weights.where(weights <= config.mismatch_cap, config.mismatch_cap if excess == "truncate" else 0.0)


def _log_ratio(numerator: Tensor, denominator: Tensor, mask: Tensor) -> Tensor:
    return (numerator - denominator).where(mask, 0.0).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)


def _clipped(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, dict[str, Tensor]]:
    low, high = 1 - config.epsilon, 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)
    capped, advantages = ratio if config.delta is None else ratio.clamp(max=config.delta), inputs.advantages
    below, above = (capped < low) & (advantages < 0), (capped > high) & (advantages > 0)
    clipped = {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}
    return torch.minimum(capped * advantages, ratio.clamp(low, high) * advantages), clipped


def _cispo(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, dict[str, Tensor]]:
    cap = CISPO_CAP if config.epsilon_high is None else config.epsilon_high
    gains = ratio.clamp(max=cap).detach() * inputs.advantages * inputs.logprobs
    return gains, {"cispo_clip_ratio": (ratio > cap) & (inputs.advantages > 0)}


def _sapo(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, dict[str, Tensor]]:
    temperature = torch.where(
        inputs.advantages > 0, ratio.new_tensor(config.sapo_temperature_pos), config.sapo_temperature_neg
    )
    return (temperature * (ratio - 1)).sigmoid() * 4 / temperature * inputs.advantages, {}
