"""The optimizer updates of one step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tandem.algorithm.losses import LossInputs, UpdateSize, policy_loss
from tandem.config.schema import Config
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

    def train_on(self, groups: Sequence[Group]) -> Iterator[Metrics]:
        """Run the step's updates one by one, and yield the metrics of each."""
        algorithm, samples = self.config.algorithm, samples_of(groups)
        count = algorithm.updates_per_batch
        tokens = sum(sum(sample.loss_mask) for sample in samples)
        size = UpdateSize(len(samples) / count, max(tokens, 1) / count, self.config.rollout.max_new_tokens)
        parts = [samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)]
        parts *= algorithm.iterations
        old_logprobs = self._old_logprobs(groups) if len(parts) > 1 else None
        for index, part in enumerate(parts):
            self.optimizer.zero_gradients()
            metrics = self.backward(select(groups, set(part).__contains__), size, old_logprobs if index else None)
            yield metrics | self.optimizer.step()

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
        if old_logprobs is None:
            gaps = torch.cat(tally.gaps)
            metrics |= {"logprob_gap/max": float(gaps.max()), "logprob_gap/tokens": len(gaps)}
        return metrics

    def _micro_batch(
        self, groups: list[Group], size: UpdateSize, old_logprobs: dict[Sample, list[float]] | None, tally: Tally
    ) -> None:
        samples = samples_of(groups)
        logprobs = self.policy.logprobs(groups, self.config.rollout.temperature)
        with one_thread():
            flat = logprobs.detach().to("cpu", torch.float64).requires_grad_()
            current = pad_sequence(list(flat.split([len(sample.ids) for sample in samples])), batch_first=True)
            inputs = LossInputs(
                logprobs=current,
                old_logprobs=_padded([old_logprobs[sample] for sample in samples])
                if old_logprobs
                else current.detach(),
                reference_logprobs=self._reference_logprobs(samples),
                advantages=_padded([[sample.advantage] for sample in samples]),
                mask=_padded([sample.loss_mask for sample in samples]).bool(),
            )
            loss, statistics = policy_loss(inputs, size, self.config.algorithm)
            gradient = torch.autograd.grad(loss, flat)[0] if logprobs.requires_grad else None
            tally.loss += float(loss.detach())
            tally.sums.update({name: float(values.sum()) for name, values in statistics.items()})
        sampled = [logprob for sample in samples for logprob in sample.logprobs]
        tally.gaps.append((flat.detach() - torch.tensor(sampled, dtype=torch.float64)).abs())
        if gradient is not None:
            logprobs.backward(gradient.to(logprobs))

    def _affects_gradient(self, sample: Sample) -> bool:
        return any(sample.loss_mask) and (sample.advantage != 0 or self.config.algorithm.beta > 0)

    def _old_logprobs(self, groups: Sequence[Group]) -> dict[Sample, list[float]]:
        """The trainer's own, before the first update. With exact kernels the generator has already computed them."""
        found = {sample: sample.logprobs for sample in samples_of(groups)}
        if not self.policy.mode.kernels.EXACT:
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
