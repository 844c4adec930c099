"""From prompts to scored groups: samples episodes, and has the rewards score them."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tandem.config.rollout import RolloutConfig
from tandem.data import PromptStream
from tandem.errors import InputError, if_out_of_memory
from tandem.rewards.scorer import Scorer
from tandem.rollout.metrics import describe, describe_sources, describe_teacher
from tandem.rollout.runner import RolloutRunner, Sampled
from tandem.system import status
from tandem.types import Batch, Generator, Group, Metrics, Prompt, Sampling, TrainerState, keyed_seed, samples_of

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
        return describe(self.groups) | describe_teacher(self.groups) | self.means | dict(self.totals)


@dataclass
class Sampler:
    """Samples groups from a generator, and scores them."""

    config: RolloutConfig
    seed: int
    generator: Generator
    runner: RolloutRunner
    tokenizer: Any
    scorer: Scorer
    vocabulary: float

    def __post_init__(self) -> None:
        config = self.config
        self.generating_seconds = 0.0  # in all its calls
        self.sampling = Sampling(
            config.max_new_tokens,
            config.temperature,
            config.top_p,
            config.top_k,
            tuple(config.stop),
            config.min_p,
            config.repetition_penalty,
        )

    def batch(self, stream: PromptStream, state: TrainerState, step: int) -> Batch:
        """Sample and score the groups of one step."""
        scored = self.scored(stream.take(self.config.prompts_per_step, state), state, (step, 0))
        if self.config.resample_rounds:
            self._resample(scored, stream, state, step)
        return Batch(scored.groups, scored.metrics | describe_sources(scored.groups), stream.position, stream.epoch)

    def scored(
        self,
        prompts: Sequence[Prompt],
        state: TrainerState,
        key: Key,
        samples: int | None = None,
        sampling: Sampling | None = None,
        *,
        may_all_fail: bool = False,
    ) -> Scored:
        """Sample a group for each prompt, by default as in training, and give each sample its rewards."""
        self.generator.take_counts()  # what came before is not this batch's
        started = time.perf_counter()
        try:
            sampled = self.generate(prompts, samples or self.config.group_size, sampling or self.sampling, key)
            if sampled.breakdown and not may_all_fail:
                raise sampled.breakdown
            generated = time.perf_counter()
            seed = keyed_seed(self.seed, "rewards", *key)
            with status.doing("scoring"):
                scores = self.scorer.score(sampled.groups, state, seed)
        except Exception:  # after a signal there is no time to wait; closing the runner does it then
            self.runner.after_scoring()
            raise
        self.runner.after_scoring()
        self.generating_seconds += generated - started

        totals: Metrics = {"time/generate": generated - started, "time/reward": time.perf_counter() - generated}
        if counts := self.generator.take_counts():
            totals |= {"engine/passes": counts.passes, "engine/preemptions": counts.preemptions}
        return Scored(sampled.groups, scores.means | sampled.metrics, Counter(scores.counts | totals))

    @status.doing("generating")
    def generate(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling, key: Key) -> Sampled:
        """Sample a group for each prompt, all at once."""
        for prompt in prompts:
            self._check_tokens(prompt)
        seeded = [(keyed_seed(self.seed, *key, slot), prompt) for slot, prompt in enumerate(prompts)]
        with if_out_of_memory("generating", "Lower generator.cache_gb or generator.max_batch_size."):
            return self.runner.sample(self.generator, seeded, samples, sampling)

    def _resample(self, scored: Scored, stream: PromptStream, state: TrainerState, step: int) -> None:
        """Replace the groups whose rewards are all equal by groups of new prompts."""
        scored.means["reward_before_resampling"] = describe(scored.groups)["reward"]
        scored.totals["resampled_groups"] = 0
        deciding = self.config.resample_by
        names = dict.fromkeys(
            [*self.scorer.names, *(name for each in samples_of(scored.groups) for name in each.rewards)]
        )
        if deciding and deciding not in names:
            raise InputError(f"rollout.resample_by: no reward is named {deciding!r}. Choose one of {', '.join(names)}.")
        for attempt in range(1, self.config.resample_rounds + 1):
            slots = [slot for slot, group in enumerate(scored.groups) if not group.rewards_differ(deciding)]
            if not slots:
                return
            more = self.scored(stream.take(len(slots), state), state, (step, attempt), may_all_fail=True)
            for slot, group in zip(slots, more.groups, strict=True):
                if not all(sample.skipped for sample in group.samples):
                    scored.groups[slot] = group
            scored.means = more.means | scored.means  # a reward may log something only now
            scored.totals.update(more.totals, resampled_groups=len(slots))

    def _check_tokens(self, prompt: Prompt) -> None:
        if (token := max(prompt.ids, default=0)) >= self.vocabulary:
            text = self.tokenizer.convert_ids_to_tokens(token)
            raise InputError(
                f"{prompt.where or 'The prompt'}: the token {text!r} has the id {token}, but the model has "
                f"{self.vocabulary} embeddings. Remove it, or use the model's own tokenizer."
            )
