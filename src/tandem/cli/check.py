"""Before a long job: compare generator, trainer and transformers, and show a few scored groups."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from tandem.config.schema import Config
from tandem.errors import TandemError
from tandem.model.gap import GAP_LIMITS
from tandem.run.start import open_sampler
from tandem.system.processor import is_faster_in_bfloat16
from tandem.system.terminal import console, excerpt, labelled, number, printable, question, transcript
from tandem.types import Group, Metrics, Tree, flatten, samples_of, trees_of

if TYPE_CHECKING:
    from tandem.run.session import Session

GROUPS = 4


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def run(config: Config, arguments: Namespace) -> None:
    """Sample and score a few groups, print the checks, and fail if the log-probabilities disagree."""
    with open_sampler(config, needs="train") as (session, sampler):
        scored = sampler.scored(session.train_stream().take(GROUPS, session.state), session.state, key=(1, 0))
        sampler.generator.sleep()
        agree = _show_agreement(session, trees_of(scored.groups))
        _show_groups(session, scored.groups)
        _show_summary(scored.groups, scored.metrics)
        _show_faster_dtype(session)
    if not agree:
        raise TandemError('The log-probabilities disagree, so do not train this way. Try model.kernels = "stock".')


def _show_agreement(session: "Session", trees: list[Tree]) -> bool:
    resolved = session.config.model
    temperature = session.config.rollout.temperature
    rows = flatten(trees)
    trainer = session.learner.logprobs(trees, temperature)
    limit = GAP_LIMITS[resolved.dtype]
    others = [
        (
            "generator against trainer",
            {row: row.logprobs["sampler"] for row in rows},
            0.0 if session.learner.is_exact else limit,
        ),
        ("trainer against transformers", session.learner.transformers_logprobs(trees, temperature), limit),
    ]
    tokens = sum(row.length for row in rows)
    console().print(
        labelled("Log-probabilities", f" of {tokens} tokens ({resolved.kernels} kernels, {resolved.dtype})")
    )
    verdicts = []
    for name, other, allowed in others:
        gaps = [abs(ours - theirs) for row in rows for ours, theirs in zip(trainer[row], other[row], strict=True)]
        verdicts.append(all(gap <= allowed for gap in gaps))
        console().print(
            f"  {name:<30}largest gap {max(gaps):<9.2g}{'ok' if verdicts[-1] else f'FAILED: above {allowed}'}"
        )
    return all(verdicts)


def _show_faster_dtype(session: "Session") -> None:
    resolved = session.config.model
    on_exact_cpu_kernels = resolved.kernels == "exact" and session.learner.policy.device.type == "cpu"
    if on_exact_cpu_kernels and resolved.dtype == "float32" and is_faster_in_bfloat16():
        advice = 'this processor multiplies faster in bfloat16, which is exact too. Try model.dtype = "bfloat16".'
        console().print(labelled("Speed: ", advice))


def _show_groups(session: "Session", groups: list[Group]) -> None:
    out, first = console(), groups[0].samples[0].prompt
    out.print(labelled("\nRendered prompt", f" ({printable(first.where)}; {len(first.ids)} tokens)"))
    out.print(printable(session.tokenizer.decode(first.ids)))
    for group in groups:
        out.print(labelled("\nPrompt ", excerpt(question(group.samples[0].prompt))))
        for sample in group.samples:
            parts = ", ".join(f"{name} {number(value, '.2f')}" for name, value in sample.rewards.items())
            detail = f" ({printable(parts)})" if len(sample.rewards) > 1 else ""
            score = f"reward {number(sample.reward, '5.2f')}{detail}"
            out.print(f"  {score}  {sample.finish_reason:<6}  {excerpt(sample.text, 100)}")
            if problem := sample.skipped or sample.failure:
                out.print(f"    {'skipped' if sample.skipped else 'failed'}: {excerpt(problem, 200)}")
        if group.samples[0].spans is not None:
            out.print(labelled("Its first episode", " (trained tokens are between ⟦ and ⟧)"))
            out.print(transcript(group.samples[0]))


def _show_summary(groups: list[Group], metrics: Metrics) -> None:
    out, truncated, signal = console(), metrics["completions/clipped_ratio"], 1 - metrics["frac_reward_zero_std"]
    out.print(labelled("\nMean reward: ", number(metrics["reward"])))
    advice = "  Raise rollout.max_new_tokens, unless brevity is the aim." if truncated > 0.5 else ""
    out.print(labelled("Samples truncated: ", f"{truncated:.0%}{advice}"))
    if not any(sample.rewards for sample in samples_of(groups)):
        return  # there is only a teacher
    advice = (
        "" if signal else "  Each group's rewards are all equal. Try easier prompts, partial credit or larger groups."
    )
    out.print(labelled("Groups with a learning signal: ", f"{signal:.0%} of {len(groups)}{advice}"))
