"""Samples and scores held-out prompts."""

from collections.abc import Sequence
from dataclasses import replace

from tandem.config.schema import EvalConfig
from tandem.data import MixedPrompts
from tandem.rewards.scorer import Scorer
from tandem.rollout.metrics import average, pass_at_k
from tandem.rollout.sampler import Sampler, Scored
from tandem.rollout.token_scorers import TokenScorer
from tandem.system import status
from tandem.types import Group, Metrics, Prompt, TrainerState, samples_of


@status.doing("evaluating")
def evaluate(
    sampler: Sampler, prompts: Sequence[Prompt], config: EvalConfig, state: TrainerState, teacher: TokenScorer | None
) -> tuple[list[Group], Metrics]:
    """Evaluate the published weights. The randomness is always the same, so that only the weights differ.

    Each source is sampled as if it were the only one. The metrics are those of all together, and of each by name.
    """
    own = config.model_dump(include={"max_new_tokens", "temperature", "top_p", "top_k"}, exclude_none=True)
    by_source = prompts.by_source if isinstance(prompts, MixedPrompts) else {"": prompts}
    sampling = replace(sampler.sampling, **own)
    sets = {
        source: sampler.scored(held_out[: config.max_prompts], state, ("eval",), config.samples, sampling)
        for source, held_out in by_source.items()
    }
    whole = Scored([], average([scored.means for scored in sets.values()]))
    for scored in sets.values():
        whole.groups += scored.groups
        whole.totals.update(scored.totals)
    if teacher:
        teacher.score(whole.groups, sampling.temperature or 1.0)  # greedy samples have the log-probabilities of 1
    prefixed = {"eval": whole} | {f"eval/{source}": scored for source, scored in sets.items() if source}
    return whole.groups, {
        f"{prefix}/{name}": value
        for prefix, scored in prefixed.items()
        for name, value in (scored.metrics | _pass_rates(scored.groups, config, sampler.scorer)).items()
    }


def _pass_rates(groups: list[Group], config: EvalConfig, scorer: Scorer) -> Metrics:
    """Compute pass@k over the prompts that the deciding reward is for."""
    if not any(sample.rewards or sample.failure for sample in samples_of(groups)):
        return {}  # there is only a teacher
    if config.reward in scorer.names:
        groups = [group for group in groups if config.reward in scorer.names_for(group.prompt.source_name)]
    elif config.reward and not any(config.reward in sample.rewards for sample in samples_of(groups)):
        return {}  # it is an agent's or an environment's own, and no episode gave it
    return pass_at_k(groups, config.pass_reward, config.reward) if groups else {}
