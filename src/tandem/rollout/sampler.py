"""The sampling stage: from prompts to scored groups that are ready to train on."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tandem.algorithm.advantages import advantages
from tandem.config.schema import Config
from tandem.data import PromptStream
from tandem.errors import InputError, if_out_of_memory
from tandem.model.loading import decode
from tandem.rewards.scorer import Scorer
from tandem.rollout.metrics import describe, pass_at_k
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


class Sampler:
    def __init__(self, config: Config, generator: Generator, tokenizer: Any, scorer: Scorer, vocabulary: float) -> None:
        self.config, self.generator, self.tokenizer, self.scorer = config, generator, tokenizer, scorer
        self.vocabulary, rollout = vocabulary, config.rollout
        self.sampling = Sampling(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, tuple(rollout.stop)
        )

    def generate(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, key: Key) -> list[Group]:
        for prompt in prompts:
            self._check_tokens(prompt)
        seeds = (keyed_seed(self.config.run.seed, *key, slot) for slot in range(len(prompts)))
        requests = [Request(prompt.ids, samples, seed, sampling) for prompt, seed in zip(prompts, seeds, strict=True)]
        with if_out_of_memory("generating", "Lower generator.cache_gb or generator.max_batch_size."):
            groups = [Group(*pair) for pair in zip(prompts, self.generator.generate(requests), strict=True)]
        for sample in samples_of(groups):
            sample.text = decode(self.tokenizer, sample.ids, skip_special_tokens=True)
        return groups

    def batch(self, stream: PromptStream, state: TrainerState, step: int) -> Batch:
        """The groups for a step, with their advantages and loss masks."""
        algorithm = self.config.algorithm
        groups, metrics = self._scored_with_resampling(stream, state, step)
        rewards = [
            [math.nan if sample.reward is None else sample.reward for sample in group.samples] for group in groups
        ]
        with one_thread():
            values = advantages(torch.tensor(rewards, dtype=torch.float64), algorithm.scale_rewards)
        for sample, advantage in zip(samples_of(groups), values.flatten().tolist(), strict=True):
            sample.advantage = advantage
            if algorithm.mask_truncated_completions and sample.finish_reason == "length":
                sample.loss_mask = [False] * len(sample.ids)
        return Batch(groups, describe(groups) | metrics, stream.position, stream.epoch)

    def evaluate(self, prompts: Sequence[Prompt], state: TrainerState) -> tuple[list[Group], Metrics]:
        """Every evaluation of a run uses the same randomness, so that only the weights differ."""
        settings = self.config.eval
        own = settings.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)
        chosen = [prompts[index] for index in range(min(len(prompts), settings.max_prompts or len(prompts)))]
        groups, metrics = self._scored(chosen, settings.samples, replace(self.sampling, **own), ("eval",), state)
        metrics = describe(groups) | pass_at_k(groups, settings.pass_reward) | metrics
        return groups, {f"eval/{name}": value for name, value in metrics.items()}

    def _check_tokens(self, prompt: Prompt) -> None:
        if (token := max(prompt.ids)) >= self.vocabulary:
            text = self.tokenizer.convert_ids_to_tokens(token)
            raise InputError(
                f"{prompt.source or 'The prompt'}: the token {text!r} has the id {token}, but the model has "
                f"{self.vocabulary} embeddings. Remove it, or use the model's own tokenizer."
            )

    def _scored_with_resampling(
        self, stream: PromptStream, state: TrainerState, step: int
    ) -> tuple[list[Group], Metrics]:
        rollout = self.config.rollout

        def draw(count: int, attempt: int) -> tuple[list[Group], Metrics]:
            return self._scored(stream.take(count), rollout.group_size, self.sampling, (step, attempt), state)

        groups, metrics = draw(rollout.prompts_per_step, 0)
        if rollout.resample_rounds:
            metrics |= {"resampled_groups": 0, "reward_before_resampling": describe(groups)["reward"]}
        for attempt in range(1, rollout.resample_rounds + 1):
            slots = [slot for slot, group in enumerate(groups) if not group.has_signal]
            if not slots:
                break
            replacements, more = draw(len(slots), attempt)
            for slot, group in zip(slots, replacements, strict=True):
                groups[slot] = group
            metrics["resampled_groups"] += len(slots)
            for name in (name for name in more if name.startswith("time/") or name.endswith("/timeouts")):
                metrics[name] = metrics.get(name, 0) + more[name]  # a reward may log one only now
        return groups, metrics

    def _scored(
        self, prompts: list[Prompt], samples: int, sampling: Sampling, key: Key, state: TrainerState
    ) -> tuple[list[Group], Metrics]:
        started = time.perf_counter()
        groups = self.generate(prompts, samples, sampling, key)
        generated = time.perf_counter()
        scores = self.scorer.score(groups, state, keyed_seed(self.config.run.seed, "rewards", *key))
        metrics = scores.means | scores.counts
        return groups, metrics | {"time/generate": generated - started, "time/reward": time.perf_counter() - generated}
