"""The optimizer updates of one step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tandem.algorithm.losses import LossInputs, UpdateSize, mismatch_weights, policy_loss
from tandem.config.schema import Config
from tandem.errors import TandemError
from tandem.model.gap import is_exact
from tandem.model.policy import Policy
from tandem.ranks.channel import together
from tandem.system import status
from tandem.system.threads import one_thread
from tandem.trainer.optimizer import Optimizer
from tandem.types import Group, Metrics, Sample, samples_of, select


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


class Trainer:
    """Computes the gradients of the GRPO loss. Each rank has one, and gets the same calls with the whole batch."""

    def __init__(self, policy: Policy, config: Config, total_updates: int) -> None:
        self.policy = policy
        self.config = config
        self.optimizer = Optimizer(policy.sharded, policy.mode.kernels, config.optimizer, total_updates)
        self.exact = is_exact(config, policy.mode)

    def gradients(self, groups: Sequence[Group], version: int) -> Iterator[Metrics]:
        """Yields whenever an update's gradient is ready for `optimizer.step`. `version` is that of the weights."""
        algorithm = self.config.algorithm
        samples = samples_of(groups)
        count = algorithm.updates_per_batch
        tokens = sum(sum(sample.loss_mask) for sample in samples)
        size = UpdateSize(len(samples) / count, max(tokens, 1) / count, self.config.rollout.max_new_tokens)
        parts = [samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)]
        parts *= algorithm.iterations
        lagging = samples[0].weight_version != version
        old_logprobs = self._old_logprobs(groups, lagging) if lagging or len(parts) > 1 else None
        for index, part in enumerate(parts):
            self.optimizer.zero_gradients()
            chosen = select(groups, set(part).__contains__)
            metrics = self.backward(chosen, size, old_logprobs if lagging or index else None)
            if lagging and not index:
                metrics |= {"logprob_gap/max": None, "logprob_gap/tokens": 0}
            yield metrics | {"grad_norm": self.optimizer.finish_gradients()}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def backward(
        self, groups: Sequence[Group], size: UpdateSize, old_logprobs: dict[Sample, list[float]] | None = None
    ) -> Metrics:
        """Add these samples' gradient. Without `old_logprobs`, the weights are the ones that sampled them."""
        own = Tally()
        budget = self.config.trainer.micro_batch_tokens
        # With nothing to learn from, one sample still runs, so that every step measures the gap.
        useful = select(groups, self._affects_gradient)
        with torch.set_grad_enabled(bool(useful)):
            for batch in self.policy.own_batches(useful or [Group(groups[0].prompt, groups[0].samples[:1])], budget):
                if batch:
                    own.add(self._micro_batch(batch, size, old_logprobs))
                else:
                    self.policy.keep_in_step()
        tally = Tally()
        for theirs in self.policy.mesh.from_dp_ranks(own):
            tally.add(theirs)

        tokens = max(1, sum(sum(sample.loss_mask) for sample in samples_of(groups)))
        metrics: Metrics = {"loss": tally.loss, **{name: total / tokens for name, total in tally.sums.items()}}
        if not math.isfinite(tally.loss):
            message = "The loss is not finite, and no update was made. Lower optimizer.lr, or check the rewards."
            raise together(TandemError(message))
        if old_logprobs is None:
            largest = float(torch.tensor(tally.gaps, dtype=torch.float64).max())  # Python's max would lose a NaN
            metrics |= {"logprob_gap/max": largest, "logprob_gap/tokens": tally.tokens}
        return metrics

    def _micro_batch(
        self, groups: list[Group], size: UpdateSize, old_logprobs: dict[Sample, list[float]] | None
    ) -> Tally:
        samples = samples_of(groups)
        algorithm = self.config.algorithm
        logprobs = self.policy.logprobs(groups, self.config.rollout.temperature)
        with one_thread():
            flat = logprobs.detach().to("cpu", torch.float64).requires_grad_()
            current = pad_sequence(list(flat.split([sample.length for sample in samples])), batch_first=True)
            old = _padded([old_logprobs[sample] for sample in samples]) if old_logprobs else current.detach()
            sampled = _padded([sample.sampled_logprobs for sample in samples])
            mask = _padded([sample.where_sampled(sample.loss_mask) for sample in samples]).bool()
            inputs = LossInputs(
                logprobs=current,
                old_logprobs=old,
                reference_logprobs=self._reference_logprobs(samples),
                advantages=_padded([[sample.advantage] for sample in samples]),
                mask=mask,
                mismatch_weights=None if self.exact else mismatch_weights(old, sampled, mask, algorithm),
            )
            loss, statistics = policy_loss(inputs, size, algorithm)
            gradient = torch.autograd.grad(loss, flat)[0] if torch.is_grad_enabled() else None
            sums = {name: float(values.sum()) for name, values in statistics.items()}
        generated = [logprob for sample in samples for logprob in sample.sampled_logprobs]
        gap = (flat.detach() - torch.tensor(generated, dtype=torch.float64)).abs().max()
        if gradient is not None:
            logprobs.backward(gradient.to(logprobs))
        status.count_tokens("updating", len(flat) * self.policy.mesh.dp_size)  # other ranks do about as much
        return Tally(float(loss.detach()), sums, [float(gap)], len(flat))

    def _affects_gradient(self, sample: Sample) -> bool:
        return any(sample.loss_mask) and (sample.advantage != 0 or self.config.algorithm.beta > 0)

    def _old_logprobs(self, groups: Sequence[Group], lagging: bool) -> dict[Sample, list[float]]:
        """The trainer's own, before the first update; but the generator's where they are equal, or under lag."""
        found = {sample: sample.sampled_logprobs for sample in samples_of(groups)}
        if not self.exact and not lagging:
            useful = select(groups, self._affects_gradient)
            found |= self.policy.sample_logprobs(
                useful, self.config.rollout.temperature, self.config.trainer.micro_batch_tokens
            )
        return found

    def _reference_logprobs(self, samples: list[Sample]) -> Tensor | None:
        if not self.config.algorithm.beta:
            return None
        # Only a sample that is masked out entirely has none.
        return _padded([each.reference_logprobs if any(each.loss_mask) else each.sampled_logprobs for each in samples])


def _padded(rows: Sequence[Sequence[float] | None]) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows], batch_first=True)
