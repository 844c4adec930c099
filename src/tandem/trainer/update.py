"""The optimizer updates of one step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tandem.algorithm.custom_loss import loss_for
from tandem.algorithm.losses import LossInputs, UpdateSize, entropy_threshold, mismatch_weights, policy_loss
from tandem.config.schema import Config
from tandem.errors import TandemError
from tandem.model.gap import is_exact
from tandem.model.policy import Policy
from tandem.ranks.channel import together
from tandem.system import status
from tandem.system.threads import one_thread
from tandem.trainer.optimizer import Optimizer
from tandem.types import Group, Metrics, Sample, branches_of, samples_of, select


@dataclass
class Tally:
    """What the micro-batches of one update add up to."""

    loss: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)  # over tokens
    gaps: list[float] = field(default_factory=list)  # generator against trainer: the largest of each micro-batch
    tokens: int = 0

    def add(self, other: "Tally") -> None:
        """Add another one to this."""
        self.loss += other.loss
        self.sums |= {name: self.sums.get(name, 0.0) + total for name, total in other.sums.items()}
        self.gaps += other.gaps
        self.tokens += other.tokens


@dataclass(frozen=True)
class Update:
    """What the micro-batches of one update share. The dicts have an entry for each branch of a sample."""

    size: UpdateSize
    episode_lengths: dict[Sample, int]
    old_logprobs: dict[Sample, list[float]] | None  # None: the weights are the ones that sampled
    high_entropy: dict[Sample, list[bool]] | None  # None: every token counts


class Trainer:
    """Computes the gradients of the GRPO loss. Each rank has one, and gets the same calls with the whole batch."""

    def __init__(self, policy: Policy, config: Config, total_updates: int) -> None:
        self.policy = policy
        self.config = config
        self.optimizer = Optimizer(policy.sharded, policy.mode.kernels, config.optimizer, total_updates)
        self.exact = is_exact(config, policy.mode)
        self.loss = loss_for(config.algorithm)

    def gradients(self, groups: Sequence[Group], version: int) -> Iterator[Metrics]:
        """Yields whenever an update's gradient is ready for `optimizer.step`. `version` is that of the weights."""
        algorithm = self.config.algorithm
        samples = samples_of(groups)
        count = algorithm.updates_per_batch
        parts = [samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)]
        parts *= algorithm.iterations
        lagging = any(branch.weight_version != version for sample in samples for branch in sample.branches)
        old_logprobs = self._old_logprobs(branches_of(groups), lagging) if lagging or len(parts) > 1 else None
        for index, part in enumerate(parts):
            self.optimizer.zero_gradients()
            chosen = select(groups, set(part).__contains__)
            update = self._plan(chosen, samples, old_logprobs if lagging or index else None)
            metrics = self.backward(chosen, update)
            if lagging and not index:
                metrics |= {"logprob_gap/max": None, "logprob_gap/tokens": 0}
            yield metrics | {"grad_norm": self.optimizer.finish_gradients()}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def backward(self, groups: Sequence[Group], update: Update) -> Metrics:
        """Add the gradient of an update's samples."""
        own = Tally()
        budget = self.config.trainer.token_budget
        branches = branches_of(groups)
        useful = select(branches, self._affects_gradient)
        # With nothing to learn from, one sample still runs, so that every step measures the gap.
        running = useful or [Group(group.prompt, group.samples[:1]) for group in branches[:1]]
        with torch.set_grad_enabled(bool(useful)), self.policy.rounded.training():
            for batch in self.policy.own_batches(running, budget):
                if batch:
                    own.add(self._micro_batch(batch, update))
                else:
                    self.policy.keep_in_step()
        tally = Tally()
        for theirs in self.policy.mesh.from_dp_ranks(own):
            tally.add(theirs)

        tokens = update.size.own_tokens
        metrics: Metrics = {"loss": tally.loss, **{name: total / tokens for name, total in tally.sums.items()}}
        if self.config.algorithm.entropy_coef:
            metrics["entropy_coef"] = self.config.algorithm.entropy_coef
        if not math.isfinite(tally.loss):
            message = "The loss is not finite, and no update was made. Lower optimizer.lr, or check the rewards."
            raise together(TandemError(message))
        if update.old_logprobs is None:
            # Python's max would lose a NaN.
            largest = float(torch.tensor([0.0, *tally.gaps], dtype=torch.float64).max())
            metrics |= {"logprob_gap/max": largest, "logprob_gap/tokens": tally.tokens}
        return metrics

    def _plan(
        self, groups: Sequence[Group], batch: list[Sample], old_logprobs: dict[Sample, list[float]] | None
    ) -> Update:
        """Work out what must be known of a whole update, which takes these groups of the batch."""
        count = self.config.algorithm.updates_per_batch
        lengths = {sample: _loss_tokens(sample) for sample in samples_of(groups)}
        high_entropy = self._high_entropy(groups) if self.config.algorithm.top_entropy_quantile < 1 else None
        size = UpdateSize(
            samples=sum(not sample.has_failed for sample in batch) / count,
            tokens=max(1, sum(map(_loss_tokens, batch))) / count,
            max_new_tokens=self.config.rollout.max_new_tokens,
            own_tokens=max(1, sum(lengths.values())),
            advantaged_samples=max(1, sum(bool(length and sample.advantage) for sample, length in lengths.items())),
            entropy_tokens=max(1, sum(map(sum, high_entropy.values()) if high_entropy else lengths.values())),
        )
        by_branch = {branch: length for sample, length in lengths.items() for branch in sample.branches}
        return Update(size, by_branch, old_logprobs, high_entropy)

    def _high_entropy(self, groups: Sequence[Group]) -> dict[Sample, list[bool]]:
        """The quantile is over all the update's tokens, so it takes a forward pass of its own."""
        config = self.config
        branches = branches_of(groups)
        masks = {sample: sample.where_sampled(sample.loss_mask) for sample in samples_of(branches)}
        counted = select(branches, lambda sample: any(masks[sample]))
        found = self.policy.sample_entropies(counted, config.rollout.temperature, config.trainer.token_budget)
        entropies = [value for sample, values in found.items() for value in compress(values, masks[sample])]
        lowest = entropy_threshold(entropies, config.algorithm.top_entropy_quantile)
        for sample, values in found.items():
            masks[sample] = [counts and value >= lowest for counts, value in zip(masks[sample], values, strict=True)]
        return masks

    def _micro_batch(self, groups: list[Group], update: Update) -> Tally:
        samples = samples_of(groups)
        temperature = self.config.rollout.temperature
        if self._needs_entropy:
            scores = self.policy.scores(groups, temperature)
        else:
            scores = self.policy.logprobs(groups, temperature)[:, None]
        with one_thread():
            flat = scores.detach().to("cpu", torch.float64).requires_grad_()
            loss, statistics = policy_loss(self.loss, self._inputs(samples, flat, update), self.config.algorithm)
            gradient = torch.autograd.grad(loss, flat)[0] if torch.is_grad_enabled() else None
            sums = {name: float(values.sum()) for name, values in statistics.items()}
        generated = [logprob for sample in samples for logprob in sample.sampled_logprobs]
        gap = (flat.detach()[:, 0] - torch.tensor(generated, dtype=torch.float64)).abs().max()
        if gradient is not None:
            scores.backward(gradient.to(scores))
        status.count_tokens("updating", len(flat) * self.policy.mesh.dp_size)  # other ranks do about as much
        return Tally(float(loss.detach()), sums, [float(gap)], len(flat))

    def _inputs(self, samples: list[Sample], scores: Tensor, update: Update) -> LossInputs:
        """`scores` has a row for each token: its log-probability, and its entropy where that is needed."""
        lengths = [sample.length for sample in samples]
        current, *entropy = (pad_sequence(list(column.split(lengths)), batch_first=True) for column in scores.T)
        old = _padded([update.old_logprobs[sample] for sample in samples]) if update.old_logprobs else current.detach()
        sampled = _padded([sample.sampled_logprobs for sample in samples])
        mask = _padded([sample.where_sampled(sample.loss_mask) for sample in samples]).bool()
        high_entropy = update.high_entropy
        return LossInputs(
            logprobs=current,
            old_logprobs=old,
            reference_logprobs=self._reference_logprobs(samples),
            advantages=_padded([[sample.advantage] for sample in samples]),
            mask=mask,
            size=update.size,
            mismatch_weights=None if self.exact else mismatch_weights(old, sampled, mask, self.config.algorithm),
            episode_lengths=torch.tensor([[update.episode_lengths[sample]] for sample in samples]),
            generator_logprobs=None if self.config.generator.spec.native else sampled,
            entropy=entropy[0] if entropy else None,
            high_entropy=_padded([high_entropy[sample] for sample in samples]).bool() if high_entropy else None,
        )

    @property
    def _needs_entropy(self) -> bool:
        return self.config.algorithm.entropy_coef != 0 or self.config.algorithm.has_custom_loss

    def _affects_gradient(self, sample: Sample) -> bool:
        algorithm = self.config.algorithm
        needs_no_advantage = algorithm.beta > 0 or algorithm.entropy_coef != 0 or algorithm.has_custom_loss
        return any(sample.loss_mask) and (sample.advantage != 0 or needs_no_advantage)

    def _old_logprobs(self, groups: Sequence[Group], lagging: bool) -> dict[Sample, list[float]]:
        """The trainer's own, before the first update; but the generator's where they are equal, or under lag."""
        found = {sample: sample.sampled_logprobs for sample in samples_of(groups)}
        if not self.exact and not lagging:
            useful = select(groups, self._affects_gradient)
            found |= self.policy.sample_logprobs(
                useful, self.config.rollout.temperature, self.config.trainer.token_budget
            )
        return found

    def _reference_logprobs(self, samples: list[Sample]) -> Tensor | None:
        if not self.config.algorithm.beta:
            return None
        # Only a sample that is masked out entirely has none.
        return _padded([each.reference_logprobs if any(each.loss_mask) else each.sampled_logprobs for each in samples])


def _loss_tokens(sample: Sample) -> int:
    return sum(sum(branch.loss_mask) for branch in sample.branches)


def _padded(rows: Sequence[Sequence[float] | None]) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows], batch_first=True)
