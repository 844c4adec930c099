"""TRL's `rollout_func`: the script makes the samples itself."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tandem.data.content import template_options
from tandem.data.replies import read_reply
from tandem.errors import InputError
from tandem.rollout.agents.branches import spans_of
from tandem.rollout.runner import Sampled
from tandem.system.seeding import seeded
from tandem.trainer.learner import Learner
from tandem.turns import rows_of, turns_of
from tandem.types import Episode, FinishReason, Generator, Group, Prompt, Sampling, trees_of

REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class RolloutFunction:
    """The `RolloutRunner` that calls the script's function with each prompt, repeated for each sample, as TRL does."""

    def __init__(self, function: Callable[..., Any], trainer: Any, learner: Learner) -> None:
        self.function = function
        self.trainer = trainer
        self.learner = learner

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        """As in TRL without vLLM, the samples count as the present weights', whatever `logprobs` came with them."""
        prompts = [prompt for _, prompt in seeded_prompts for _ in range(samples)]
        with seeded(seeded_prompts[0][0]):
            output = self.function([copy.deepcopy(prompt.content) for prompt in prompts], self.trainer)
        _check(output, len(prompts))
        found = [self._sample(output, index, prompt, generator) for index, prompt in enumerate(prompts)]
        groups = [Group(prompts[start], found[start : start + samples]) for start in range(0, len(prompts), samples)]
        scored = self.learner.logprobs(trees_of(groups), sampling.temperature or 1.0)
        for sample in found:
            (row,) = sample.rows
            row.logprobs["sampler"] = scored.get(row, [])
            values = iter(row.logprobs["sampler"])
            for turn in sample.turns:
                turn.logprobs = [next(values) for _ in turn.ids]
                turn.entropy = -sum(turn.logprobs)  # an estimate, as for vLLM and SGLang
        return Sampled(groups)

    def after_scoring(self) -> None:
        """Nothing is kept."""

    def _sample(self, output: Mapping[str, Any], index: int, prompt: Prompt, generator: Generator) -> Episode:
        prompt_ids, ids = (list(map(int, output[key][index])) for key in REQUIRED[:2])
        mask = output["env_mask"][index] if "env_mask" in output else [1] * len(ids)
        if not prompt_ids or len(mask) != len(ids):
            raise InputError(f"rollout_func: sample {index} needs a prompt, and an env_mask as long as its completion.")
        extras = {key: values for key, values in output.items() if key not in (*REQUIRED, "env_mask")}
        columns = {key: values[index] if isinstance(values, list) else values for key, values in extras.items()}
        prompt = replace(prompt, ids=prompt_ids, columns=prompt.columns | columns)
        reason: FinishReason = "stop" if ids and ids[-1] in generator.stop_ids else "length"
        turns = turns_of(prompt.tokens, ids, [0.0 if counts else None for counts in mask], reason, generator.version)
        reply = read_reply(self.learner.tokenizer, prompt_ids, ids, template_options(prompt.columns).get("tools"))
        messages = None if isinstance(prompt.content, str) else [reply.message]
        sample = Episode(prompt, turns, reason, reply.text, messages, reply.starts_in_thinking)
        sample.rows = rows_of(prompt.tokens, turns)
        sample.spans = [spans_of(row, self.learner.tokenizer) for row in sample.rows]
        return sample


def _check(output: Any, count: int) -> None:
    if not isinstance(output, Mapping) or not all(key in output for key in REQUIRED):
        raise InputError(f"rollout_func: it should return a dict with {', '.join(REQUIRED)}.")
    for key in {"prompt_ids", "completion_ids", "env_mask"} & output.keys():
        if len(output[key]) != count:
            raise InputError(
                f"rollout_func: it got {count} prompts, and returned {len(output[key])} {key}. The prompts come "
                "already repeated for each generation, so return one sample for each."
            )
