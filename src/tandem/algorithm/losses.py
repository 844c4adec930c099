"""The losses. Each is a sum over tokens with a denominator that is fixed for the whole update.

So any division into micro-batches gives the same gradient, and a skipped sample still counts in the denominator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.algorithm.updates import UpdateSize
from tandem.config.schema import AlgorithmConfig

LOG_RATIO_LIMIT = 20.0  # clamped before the exponential; after it, the gradient would already be NaN
CISPO_CAP = 5.0
VESPO_LOG_FLOOR = math.log(1e-8)
VESPO_SMALLEST_LAMBDA = 1e-4

Statistics = dict[str, Tensor]  # [samples, tokens] values, which the metrics average over the update's loss tokens


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Tensors are [samples, tokens]; `advantages` is [samples, 1], unless tokens have their own."""

    logprobs: Tensor
    old_logprobs: Tensor  # under the weights that sampled
    reference_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor
    size: UpdateSize
    mismatch_weights: Tensor | None = None  # where the generator did not sample from exactly `old_logprobs`
    episode_lengths: Tensor | None = None  # [samples, 1]; where a row is one fork of an episode, the tokens of all
    generator_logprobs: Tensor | None = None  # where another engine sampled
    entropy: Tensor | None = None  # for the entropy bonus, and for a user's loss
    high_entropy: Tensor | None = None  # the tokens that `top_entropy_quantile` keeps

    @property
    def lengths(self) -> Tensor:
        """[samples, 1]: the tokens that each sample has in the loss, and at least 1."""
        counts = self.mask.sum(1, keepdim=True) if self.episode_lengths is None else self.episode_lengths
        return counts.clamp(min=1).to(self.logprobs.dtype)


@dataclass(frozen=True)
class Loss:
    """A policy loss: its value for each token, given the ratio of new to old probability, and their denominator."""

    terms: Callable[[Tensor, LossInputs, AlgorithmConfig], tuple[Tensor, Statistics]]
    denominator: Callable[[LossInputs], Tensor | float]
    corrects_mismatch: bool = False  # by itself, so its terms are not multiplied by the mismatch weights


def policy_loss(loss: Loss, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, Statistics]:
    """Compute these samples' share of the update's loss, with its masks, KL penalty and entropy bonus."""
    mask = inputs.mask
    size = inputs.size
    token_log_ratio = _log_ratio(inputs.logprobs, inputs.old_logprobs, mask)
    by_sequence = config.importance_sampling_level == "sequence"
    ratio = (_row_means(token_log_ratio, mask) if by_sequence else token_log_ratio).exp()

    losses, statistics = loss.terms(ratio.expand_as(mask), inputs, config)
    if config.off_policy_mask_threshold is not None:
        losses = losses.where(_near_policy(inputs, config.off_policy_mask_threshold), 0.0)
    if inputs.high_entropy is not None:
        losses = losses.where(inputs.high_entropy, 0.0)
    if inputs.mismatch_weights is not None and not loss.corrects_mismatch:
        losses = losses * inputs.mismatch_weights
    if inputs.reference_logprobs is not None:
        difference = _log_ratio(inputs.reference_logprobs, inputs.logprobs, mask)
        kl = difference.expm1() - difference
        statistics["kl"] = kl * token_log_ratio.exp() if config.use_bias_correction_kl else kl
        losses = losses + config.beta * statistics["kl"]
    losses = losses / loss.denominator(inputs)

    if config.entropy_coef:
        assert inputs.entropy is not None
        statistics["policy_loss"] = losses * size.own_tokens  # so that its mean over the tokens is their sum
        entropy = inputs.entropy if inputs.high_entropy is None else inputs.entropy * inputs.high_entropy
        losses = losses - config.entropy_coef * entropy / size.entropy_tokens
    return losses[mask].sum(), {name: values.detach().where(mask, 0) for name, values in statistics.items()}


def is_tokenwise(config: AlgorithmConfig) -> bool:
    """Whether each token's gradient follows from its own scores, whatever those of the other tokens are."""
    by_sequence = config.importance_sampling_level == "sequence" or config.off_policy_mask_threshold is not None
    return config.loss in LOSSES and config.loss != "vespo" and not by_sequence


def entropy_threshold(entropies: list[float], top_share: float) -> float:
    """Find the lowest entropy that is at or above the quantile `1 - top_share`."""
    rank = round((1 - top_share) * (len(entropies) - 1), 6)  # a whole number must not be missed through rounding
    return sorted(entropies)[math.ceil(rank)] if entropies else math.inf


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


def _row_means(values: Tensor, mask: Tensor) -> Tensor:
    return values.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def _near_policy(inputs: LossInputs, threshold: float) -> Tensor:
    """False for a sample with a negative advantage that the policy has already moved far away from."""
    sampled = inputs.old_logprobs if inputs.generator_logprobs is None else inputs.generator_logprobs
    drift = _row_means((sampled - inputs.logprobs.detach()).where(inputs.mask, 0.0), inputs.mask)
    return (inputs.advantages >= 0) | (drift <= threshold)


def _clipped(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, Statistics]:
    advantages = inputs.advantages
    low = 1 - config.epsilon
    high = 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)
    capped = ratio if config.delta is None else ratio.clamp(max=config.delta)
    below = (capped < low) & (advantages < 0)
    above = (capped > high) & (advantages > 0)
    clipped = {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}
    return -torch.minimum(capped * advantages, ratio.clamp(low, high) * advantages), clipped


def _cispo(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, Statistics]:
    cap = CISPO_CAP if config.epsilon_high is None else config.epsilon_high
    gains = ratio.clamp(max=cap).detach() * inputs.advantages * inputs.logprobs
    return -gains, {"cispo_clip_ratio": (ratio > cap) & (inputs.advantages > 0)}


def _sapo(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, Statistics]:
    temperature = torch.where(
        inputs.advantages > 0, ratio.new_tensor(config.sapo_temperature_pos), config.sapo_temperature_neg
    )
    return -((temperature * (ratio - 1)).sigmoid() * 4 / temperature * inputs.advantages), {}


def _vespo(ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, Statistics]:
    """Weights each sample by `w^k exp(lambda (1 - w))`, where w is the product of its tokens' ratios."""
    mismatch = inputs.mismatch_weights
    kept = inputs.mask if mismatch is None else inputs.mask & (mismatch > 0)
    log_w = _log_ratio(inputs.logprobs.detach(), inputs.old_logprobs, kept).sum(1, keepdim=True)
    if mismatch is not None:  # for each token, or one for the whole sample
        corrections = mismatch.log().clamp(VESPO_LOG_FLOOR, LOG_RATIO_LIMIT)
        log_w += corrections.where(kept, 0.0).sum(1, keepdim=True) if mismatch.shape == kept.shape else corrections
    log_w = log_w.clamp(VESPO_LOG_FLOOR, LOG_RATIO_LIMIT)

    positive = inputs.advantages >= 0
    power = torch.where(positive, log_w.new_tensor(config.vespo_k_pos), config.vespo_k_neg)
    decay = torch.where(positive, log_w.new_tensor(config.vespo_lambda_pos), config.vespo_lambda_neg)
    weights = (power * log_w - decay.clamp(min=VESPO_SMALLEST_LAMBDA) * log_w.expm1()).exp()
    # A mean over samples, and only over those that are never skipped.
    share = (inputs.advantages != 0) * inputs.size.own_tokens / (inputs.lengths * inputs.size.advantaged_samples)
    return -weights * inputs.advantages * inputs.logprobs * kept, {"vespo/phi_seq_mean": weights * share}


def per_token(inputs: LossInputs) -> float:
    """Give the denominator with which every token of a batch has the same weight."""
    return inputs.size.tokens


def _per_sample(inputs: LossInputs) -> Tensor:
    return inputs.lengths * inputs.size.samples


LOSSES = {
    "dapo": Loss(_clipped, per_token),
    "grpo": Loss(_clipped, _per_sample),
    "dr_grpo": Loss(_clipped, lambda inputs: inputs.size.samples * inputs.size.max_new_tokens),
    "bnpo": Loss(_clipped, lambda inputs: inputs.size.own_tokens),
    "luspo": Loss(_clipped, lambda inputs: inputs.size.samples),
    "cispo": Loss(_cispo, per_token),
    "sapo": Loss(_sapo, _per_sample),
    "vespo": Loss(_vespo, per_token, corrects_mismatch=True),
}
