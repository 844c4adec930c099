"""Computes the gradient of one optimizer update, a micro-batch at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tandem.algorithm.custom_loss import loss_for
from tandem.algorithm.losses import LossInputs, entropy_threshold, is_tokenwise, mismatch_weights, policy_loss
from tandem.algorithm.updates import Update, affects_gradient
from tandem.config.schema import AlgorithmConfig
from tandem.errors import NotFinite
from tandem.model.head import ExpectedGradient
from tandem.model.policy import Policy
from tandem.ranks.channel import together
from tandem.system import status
from tandem.system.threads import one_thread
from tandem.types import Metrics, TrainRow, Tree, flatten, select

Masks = dict[TrainRow, list[bool]]
LossResult = tuple[Tensor, float, dict[str, float]]  # the gradient of the scores, the loss, and the statistics' sums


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


@dataclass
class Trainer:
    """Computes the gradients of the GRPO loss. Each rank has one, and is given the whole of each update."""

    policy: Policy
    config: AlgorithmConfig
    temperature: float
    token_budget: int  # of a micro-batch
    is_exact: bool  # the generator's log-probabilities are the trainer's, bit for bit
    is_builtin_engine: bool
    has_token_advantages: bool = False

    def __post_init__(self) -> None:
        self.loss = loss_for(self.config, self.has_token_advantages)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def backward(self, update: Update) -> Metrics:
        """Add an update's gradient to that of the weights, and return its metrics."""
        high_entropy = None
        if self.config.top_entropy_quantile < 1:
            high_entropy = self._high_entropy(update.trees)
            kept = max(1, sum(map(sum, high_entropy.values())))
            update = replace(update, size=replace(update.size, entropy_tokens=kept))

        own = Tally()
        useful = select(update.trees, lambda row: affects_gradient(row, self.config))
        # With nothing to learn from, one row still runs, so that every step measures the gap.
        running = useful or [tree[:1] for tree in update.trees[:1]]
        with torch.set_grad_enabled(bool(useful)), self.policy.rounded.training():
            for batch in self.policy.own_batches(running, self.token_budget):
                if batch:
                    own.add(self._micro_batch(batch, update, high_entropy))
                else:
                    self.policy.run_dummy_batch()
        tally = Tally()
        for theirs in self.policy.mesh.from_dp_ranks(own):
            tally.add(theirs)
        if not math.isfinite(tally.loss):
            message = "The loss is not finite, and no update was made. Lower optimizer.lr, or check the rewards."
            raise together(NotFinite(message))
        return self._metrics(tally, update)

    def _metrics(self, tally: Tally, update: Update) -> Metrics:
        tokens = update.size.own_tokens
        metrics: Metrics = {"loss": tally.loss, **{name: total / tokens for name, total in tally.sums.items()}}
        if self.config.entropy_coef:
            metrics["entropy_coef"] = self.config.entropy_coef
        if update.is_on_policy:
            largest = float(torch.tensor([0.0, *tally.gaps], dtype=torch.float64).max())  # Python's would lose a NaN
            metrics |= {"logprob_gap/max": largest, "logprob_gap/tokens": tally.tokens}
        elif not update.index:
            metrics |= {"logprob_gap/max": None, "logprob_gap/tokens": 0}
        return metrics

    @torch.no_grad()
    def _high_entropy(self, trees: Sequence[Tree]) -> Masks:
        """Mark the tokens of highest entropy. The quantile is over the whole update, so it takes a pass of its own."""
        masks = {row: row.loss_mask for row in flatten(trees)}
        counted = select(trees, lambda row: any(row.loss_mask))
        found = self.policy.row_entropies(counted, self.temperature, self.token_budget)
        entropies = [value for row, values in found.items() for value in compress(values, row.loss_mask)]
        lowest = entropy_threshold(entropies, self.config.top_entropy_quantile)
        for row, values in found.items():
            masks[row] = [counts and value >= lowest for counts, value in zip(row.loss_mask, values, strict=True)]
        return masks

    def _micro_batch(self, trees: list[Tree], update: Update, high_entropy: Masks | None) -> Tally:
        rows = flatten(trees)
        with_entropy = bool(self.config.entropy_coef or self.config.has_custom_loss)
        generated = torch.tensor([value for row in rows for value in row.logprobs["sampler"]], dtype=torch.float64)
        loss_at = functools.partial(self._loss_at, rows, update, high_entropy)
        guess = torch.stack([generated, torch.ones_like(generated)][: 1 + with_entropy], dim=1)

        score = self.policy.scores if with_entropy else self.policy.logprobs
        scores = score(trees, self.temperature, self._expected_gradient(loss_at, guess, update)).view_as(guess)
        found = scores.detach().to("cpu", torch.float64)
        gradient, loss, sums = loss_at(found)
        if torch.is_grad_enabled():
            scores.backward(gradient.to(scores))
        status.count_tokens("updating", len(found) * self.policy.mesh.dp_size)  # other ranks do about as much
        return Tally(loss, sums, [float((found[:, 0] - generated).abs().max())], len(found))

    def _expected_gradient(
        self, loss_at: Callable[[Tensor], LossResult], guess: Tensor, update: Update
    ) -> ExpectedGradient | None:
        """Predict the gradient of a chunk of scores before the other chunks are known. None if that would often fail.

        `guess` holds the generator's log-probabilities. A wrong prediction costs time, and the head corrects it.
        """

        @functools.cache
        def at_guess() -> Tensor:
            return loss_at(guess)[0].to(self.policy.device, torch.float32)

        def at_own_scores(chunk: slice, scores: Tensor) -> Tensor:
            guess[chunk] = scores.view_as(guess[chunk])
            return loss_at(guess)[0][chunk]

        if update.is_on_policy and self.is_exact and not self.config.has_custom_loss:  # that may read the entropies
            return lambda chunk, _: at_guess()[chunk]
        weighs_sequences = not self.is_exact and self.config.mismatch_correction.startswith("sequence")
        # Waiting for each chunk's scores would cost a GPU about as much as computing the chunk again.
        return (
            at_own_scores
            if is_tokenwise(self.config) and not weighs_sequences and self.policy.device.type == "cpu"
            else None
        )

    @torch.enable_grad()
    def _loss_at(self, rows: list[TrainRow], update: Update, high_entropy: Masks | None, scores: Tensor) -> LossResult:
        with one_thread():
            scores = scores.detach().requires_grad_()
            loss, statistics = policy_loss(self.loss, self._inputs(rows, scores, update, high_entropy), self.config)
            sums = {name: float(values.sum()) for name, values in statistics.items()}
            return torch.autograd.grad(loss, scores)[0], float(loss.detach()), sums

    def _inputs(self, rows: list[TrainRow], scores: Tensor, update: Update, high_entropy: Masks | None) -> LossInputs:
        """Pad what the loss needs. `scores` has each token's log-probability, and its entropy where that is needed."""

        def logprobs_of(model: str) -> Tensor:
            """A row that adds nothing to the gradient has not been scored."""
            return _padded([row.logprobs.get(model, row.logprobs["sampler"]) for row in rows])

        lengths = [row.length for row in rows]
        current, *entropy = (pad_sequence(list(column.split(lengths)), batch_first=True) for column in scores.T)
        old = current.detach() if update.is_on_policy else logprobs_of("policy")
        sampled = logprobs_of("sampler")
        mask = _padded([row.loss_mask for row in rows]).bool()
        return LossInputs(
            logprobs=current,
            old_logprobs=old,
            reference_logprobs=logprobs_of("reference") if self.config.beta else None,
            advantages=_padded([row.advantages if self.has_token_advantages else row.advantages[:1] for row in rows]),
            mask=mask,
            size=update.size,
            mismatch_weights=None if self.is_exact else mismatch_weights(old, sampled, mask, self.config),
            episode_lengths=torch.tensor([[update.episode_lengths[row]] for row in rows]),
            generator_logprobs=None if self.is_builtin_engine else sampled,
            entropy=entropy[0] if entropy else None,
            high_entropy=_padded([high_entropy[row] for row in rows]).bool() if high_entropy else None,
        )


def _padded(rows: Sequence[Sequence[float]]) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows], batch_first=True)
