"""From prompts to scored groups that are ready to train on: sample, score, and work out the advantages."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tandem.algorithm.advantages import advantages
from tandem.config.schema import Config
from tandem.data import PromptStream
from tandem.data.replies import read_reply
from tandem.errors import InputError, if_out_of_memory
from tandem.rewards.scorer import Scorer
from tandem.rollout.metrics import describe, pass_at_k
from tandem.system import status
from tandem.system.event_loop import gather
from tandem.system.threads import one_thread
from tandem.types import (
    Batch,
    Generator,
    Group,
    Metrics,
    Prompt,
    Request,
    Sampling,
    TrainerState,
    keyed_seed,
    samples_of,
)

Key = tuple[int | str, ...]  # with the run's seed and a prompt's slot, it decides the prompt's samples


@dataclass
class Scored:
    """Groups with their rewards, and what was measured on the way."""

    groups: list[Group]
    means: Metrics = field(default_factory=dict)
    totals: Counter[str] = field(default_factory=Counter)  # seconds and counts, which add up over rounds of sampling

    @property
    def metrics(self) -> Metrics:
        """All that describes them."""
        return describe(self.groups) | self.means | dict(self.totals)


class Sampler:
    """Samples groups from a generator, and scores them."""

    def __init__(self, config: Config, generator: Generator, tokenizer: Any, scorer: Scorer, vocabulary: float) -> None:
        self.config = config
        self.generator = generator
        self.tokenizer = tokenizer
        self.scorer = scorer
        self.vocabulary = vocabulary
        self.generating_seconds = 0.0  # in all its calls
        rollout = config.rollout
        self.sampling = Sampling(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, tuple(rollout.stop)
        )

    def batch(self, stream: PromptStream, state: TrainerState, step: int) -> Batch:
        """The groups of one step, with their advantages and loss masks."""
        rollout = self.config.rollout
        scored = self.scored(stream.take(rollout.prompts_per_step), state, (step, 0))
        if rollout.resample_rounds:
            self._resample(scored, stream, state, step)
        self._add_advantages(scored.groups)
        return Batch(scored.groups, scored.metrics, stream.position, stream.epoch)

    @status.doing("evaluating")
    def evaluate(self, prompts: Sequence[Prompt], state: TrainerState) -> tuple[list[Group], Metrics]:
        """Sample and score held-out prompts. The randomness is always the same, so that only the weights differ."""
        settings = self.config.eval
        own = settings.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)
        chosen = [prompts[index] for index in range(min(len(prompts), settings.max_prompts or len(prompts)))]
        scored = self.scored(chosen, state, ("eval",), settings.samples, replace(self.sampling, **own))
        metrics = scored.metrics | pass_at_k(scored.groups, settings.pass_reward)
        return scored.groups, {f"eval/{name}": value for name, value in metrics.items()}

    def scored(
        self,
        prompts: Sequence[Prompt],
        state: TrainerState,
        key: Key,
        samples: int | None = None,
        sampling: Sampling | None = None,
    ) -> Scored:
        """Sample a group for each prompt, by default as in training, and give each sample its rewards."""
        self.generator.take_counts()  # what came before is not this batch's
        started = time.perf_counter()
        groups = self.generate(prompts, samples or self.config.rollout.group_size, sampling or self.sampling, key)
        generated = time.perf_counter()
        with status.doing("scoring"):
            scores = self.scorer.score(groups, state, keyed_seed(self.config.run.seed, "rewards", *key))
        self.generating_seconds += generated - started

        totals: Metrics = {"time/generate": generated - started, "time/reward": time.perf_counter() - generated}
        if counts := self.generator.take_counts():
            totals |= {"engine/passes": counts.passes, "engine/preemptions": counts.preemptions}
        return Scored(groups, scores.means, Counter(scores.counts | totals))

    @status.doing("generating")
    def generate(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, key: Key) -> list[Group]:
        """Sample a group for each prompt, all at once."""
        for prompt in prompts:
            self._check_tokens(prompt)

        async def group(slot: int, prompt: Prompt) -> Group:
            seed = keyed_seed(self.config.run.seed, *key, slot)
            return Group(prompt, await self.generator.generate(Request(prompt.ids, samples, seed, sampling)))

        with if_out_of_memory("generating", "Lower generator.cache_gb or generator.max_batch_size."):
            groups = self.generator.run(gather(group(slot, prompt) for slot, prompt in enumerate(prompts)))
        for sampled in groups:
            for sample in sampled.samples:
                read_reply(self.tokenizer, sampled.prompt, sample)
        return groups

    def _resample(self, scored: Scored, stream: PromptStream, state: TrainerState, step: int) -> None:
        """Replace the groups whose rewards are all equal by groups of new prompts."""
        scored.means["reward_before_resampling"] = describe(scored.groups)["reward"]
        scored.totals["resampled_groups"] = 0
        for attempt in range(1, self.config.rollout.resample_rounds + 1):
            slots = [slot for slot, group in enumerate(scored.groups) if not group.has_signal]
            if not slots:
                return
            more = self.scored(stream.take(len(slots)), state, (step, attempt))
            for slot, group in zip(slots, more.groups, strict=True):
                scored.groups[slot] = group
            scored.means = more.means | scored.means  # a reward may log something only now
            scored.totals.update(more.totals, resampled_groups=len(slots))

    def _add_advantages(self, groups: list[Group]) -> None:
        algorithm = self.config.algorithm
        rewards = [[math.nan if each.reward is None else each.reward for each in group.samples] for group in groups]
        with one_thread():
            values = advantages(torch.tensor(rewards, dtype=torch.float64), algorithm.scale_rewards)
        for sample, advantage in zip(samples_of(groups), values.flatten().tolist(), strict=True):
            sample.advantage = advantage
            if algorithm.mask_truncated_completions and sample.finish_reason == "length":
                sample.loss_mask = [False] * len(sample.ids)

    def _check_tokens(self, prompt: Prompt) -> None:
        if (token := max(prompt.ids)) >= self.vocabulary:
            text = self.tokenizer.convert_ids_to_tokens(token)
            raise InputError(
                f"{prompt.source or 'The prompt'}: the token {text!r} has the id {token}, but the model has "
                f"{self.vocabulary} embeddings. Remove it, or use the model's own tokenizer."
            )
