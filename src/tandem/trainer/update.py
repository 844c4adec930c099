"""The optimizer updates of one step."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tandem.algorithm.losses import LossInputs, UpdateSize, mismatch_weights, policy_loss
from tandem.config.schema import Config
from tandem.errors import TandemError
from tandem.model.packing import micro_batches
from tandem.model.policy import Policy
from tandem.rollout import Group, Metrics, Sample, samples_of, select
from tandem.threads import one_thread
from tandem.trainer.optimizer import Optimizer


@dataclass
class Tally:
    """What the micro-batches of one update add up to."""

    loss: float = 0.0
    sums: Counter[str] = field(default_factory=Counter)  # over tokens
    gaps: list[Tensor] = field(default_factory=list)  # generator against trainer, for each token


class Trainer:
    def __init__(self, policy: Policy, config: Config, total_updates: int) -> None:
        self.policy, self.config = policy, config
        self.optimizer = Optimizer(policy.model, policy.mode.kernels, config.optimizer, total_updates)
        self.exact = policy.mode.kernels.EXACT and config.generator.engine == "builtin"

    def train_on(
        self, groups: Sequence[Group], version: int = 0, before_change: Callable[[], None] = lambda: None
    ) -> Iterator[Metrics]:
        """Run the step's updates one by one, and yield the metrics of each.

        `version` is that of the present weights. `before_change` is called when an update's gradient is known to be
        finite, and neither the weights nor the optimizer have been touched.
        """
        algorithm, samples = self.config.algorithm, samples_of(groups)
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
            yield metrics | self.optimizer.step(before_change)

    @torch.enable_grad()
    def backward(
        self, groups: Sequence[Group], size: UpdateSize, old_logprobs: dict[Sample, list[float]] | None = None
    ) -> Metrics:
        """Add these samples' gradient. Without `old_logprobs`, the weights are the ones that sampled them."""
        tally, budget = Tally(), self.config.trainer.micro_batch_tokens
        # With nothing to learn from, one sample still runs, so that every step measures the gap.
        useful = select(groups, self._affects_gradient)
        for batch in micro_batches(useful, budget, share_prompts=self.policy.mode.packed):
            self._micro_batch(batch, size, old_logprobs, tally)
        if not useful:
            with torch.no_grad():
                self._micro_batch([Group(groups[0].prompt, groups[0].samples[:1])], size, old_logprobs, tally)

        tokens = max(1, sum(sum(sample.loss_mask) for sample in samples_of(groups)))
        metrics: Metrics = {"loss": tally.loss, **{name: total / tokens for name, total in tally.sums.items()}}
        if not math.isfinite(tally.loss):
            raise TandemError("The loss is not finite, and no update was made. Lower optimizer.lr, or check the rewards.")
        if old_logprobs is None:
            gaps = torch.cat(tally.gaps)
            metrics |= {"logprob_gap/max": float(gaps.max()), "logprob_gap/tokens": len(gaps)}
        return metrics

    def _micro_batch(
        self, groups: list[Group], size: UpdateSize, old_logprobs: dict[Sample, list[float]] | None, tally: Tally
    ) -> None:
        samples, cap = samples_of(groups), self.config.algorithm.mismatch_cap
        logprobs = self.policy.logprobs(groups, self.config.rollout.temperature)
        with one_thread():
            flat = logprobs.detach().to("cpu", torch.float64).requires_grad_()
            current = pad_sequence(list(flat.split([len(sample.ids) for sample in samples])), batch_first=True)
            old = _padded([old_logprobs[sample] for sample in samples]) if old_logprobs else current.detach()
            sampled = _padded([sample.logprobs for sample in samples])
            mask = _padded([sample.loss_mask for sample in samples]).bool()
            inputs = LossInputs(
                logprobs=current,
                old_logprobs=old,
                reference_logprobs=self._reference_logprobs(samples),
                advantages=_padded([[sample.advantage] for sample in samples]),
                mask=mask,
                mismatch_weights=None if self.exact or not cap else mismatch_weights(old, sampled, mask, cap),
            )
            loss, statistics = policy_loss(inputs, size, self.config.algorithm)
            gradient = torch.autograd.grad(loss, flat)[0] if torch.is_grad_enabled() else None
            tally.loss += float(loss.detach())
            tally.sums.update({name: float(values.sum()) for name, values in statistics.items()})
        generated = [logprob for sample in samples for logprob in sample.logprobs]
        tally.gaps.append((flat.detach() - torch.tensor(generated, dtype=torch.float64)).abs())
        if gradient is not None:
            logprobs.backward(gradient.to(logprobs))

    def _affects_gradient(self, sample: Sample) -> bool:
        return any(sample.loss_mask) and (sample.advantage != 0 or self.config.algorithm.beta > 0)

    def _old_logprobs(self, groups: Sequence[Group], lagging: bool) -> dict[Sample, list[float]]:
        """The trainer's own, before the first update; but the generator's where they are equal, or under lag."""
        found = {sample: sample.logprobs for sample in samples_of(groups)}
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
        return _padded([sample.reference_logprobs if any(sample.loss_mask) else sample.logprobs for sample in samples])


def _padded(rows: Sequence[Sequence[float] | None]) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows], batch_first=True)
