"""From prompts to scored groups: samples episodes, and has the rewards score them."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tandem.config.schema import Config
from tandem.data import MixedPrompts, PromptStream
from tandem.errors import InputError, if_out_of_memory
from tandem.rewards.scorer import Scorer
from tandem.rollout.metrics import average, describe, describe_sources, pass_at_k
from tandem.rollout.source import Sampled, Source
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
        return describe(self.groups) | self.means | dict(self.totals)


class Sampler:
    """Samples groups from a generator, and scores them."""

    def __init__(
        self, config: Config, generator: Generator, source: Source, tokenizer: Any, scorer: Scorer, vocabulary: float
    ) -> None:
        self.config = config
        self.generator = generator
        self.source = source
        self.tokenizer = tokenizer
        self.scorer = scorer
        self.vocabulary = vocabulary
        self.generating_seconds = 0.0  # in all its calls
        rollout = config.rollout
        self.sampling = Sampling(
            rollout.max_new_tokens,
            rollout.temperature,
            rollout.top_p,
            rollout.top_k,
            tuple(rollout.stop),
            rollout.min_p,
            rollout.repetition_penalty,
        )

    def batch(self, stream: PromptStream, state: TrainerState, step: int) -> Batch:
        """Sample and score the groups of one step."""
        rollout = self.config.rollout
        scored = self.scored(stream.take(rollout.prompts_per_step), state, (step, 0))
        if rollout.resample_rounds:
            self._resample(scored, stream, state, step)
        return Batch(scored.groups, scored.metrics | describe_sources(scored.groups), stream.position, stream.epoch)

    @status.doing("evaluating")
    def evaluate(self, prompts: Sequence[Prompt], state: TrainerState) -> tuple[list[Group], Metrics]:
        """Sample and score held-out prompts. The randomness is always the same, so that only the weights differ.

        Each source is sampled as if it were the only one. The metrics are those of all together, and of each by name.
        """
        settings = self.config.eval
        own = settings.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)
        by_source = prompts.by_source if isinstance(prompts, MixedPrompts) else {"": prompts}
        sampling = replace(self.sampling, **own)
        sets = {
            source: self.scored(held_out[: settings.max_prompts], state, ("eval",), settings.samples, sampling)
            for source, held_out in by_source.items()
        }
        whole = Scored([], average([scored.means for scored in sets.values()]))
        for scored in sets.values():
            whole.groups += scored.groups
            whole.totals.update(scored.totals)
        prefixed = {"eval": whole} | {f"eval/{source}": scored for source, scored in sets.items() if source}
        return whole.groups, {
            f"{prefix}/{name}": value
            for prefix, scored in prefixed.items()
            for name, value in (scored.metrics | self._pass_rates(scored.groups)).items()
        }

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
            sampled = self.generate(prompts, samples or self.config.rollout.group_size, sampling or self.sampling, key)
            if sampled.breakdown and not may_all_fail:
                raise sampled.breakdown
            generated = time.perf_counter()
            seed = keyed_seed(self.config.run.seed, "rewards", *key)
            with status.doing("scoring"):
                scores = self.scorer.score(sampled.groups, state, seed)
        except Exception:  # after a signal there is no time to wait; closing the source does it then
            self.source.after_scoring()
            raise
        self.source.after_scoring()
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
        seeded = [(keyed_seed(self.config.run.seed, *key, slot), prompt) for slot, prompt in enumerate(prompts)]
        with if_out_of_memory("generating", "Lower generator.cache_gb or generator.max_batch_size."):
            return self.source.sample(self.generator, seeded, samples, sampling)

    def _pass_rates(self, groups: list[Group]) -> Metrics:
        """pass@k, over the prompts that the deciding reward is for."""
        settings = self.config.eval
        if settings.reward in self.scorer.names:
            groups = [group for group in groups if settings.reward in self.scorer.names_for(group.prompt.source_name)]
        elif settings.reward and not any(settings.reward in sample.rewards for sample in samples_of(groups)):
            return {}  # it is an agent's or an environment's own, and no episode gave it
        return pass_at_k(groups, settings.pass_reward, settings.reward) if groups else {}

    def _resample(self, scored: Scored, stream: PromptStream, state: TrainerState, step: int) -> None:
        """Replace the groups whose rewards are all equal by groups of new prompts."""
        scored.means["reward_before_resampling"] = describe(scored.groups)["reward"]
        scored.totals["resampled_groups"] = 0
        for attempt in range(1, self.config.rollout.resample_rounds + 1):
            slots = [slot for slot, group in enumerate(scored.groups) if not group.has_signal]
            if not slots:
                return
            more = self.scored(stream.take(len(slots)), state, (step, attempt), may_all_fail=True)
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
