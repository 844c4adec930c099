"""Chooses the held-out answers that are printed after training, and says how many changed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tandem.system.terminal import excerpt, number, question
from tandem.types import Group

EXAMPLES = 3


@dataclass(frozen=True)
class Answer:
    """How the model did on one prompt: its mean reward, and the sample that is nearest to that."""

    mean_reward: float
    reward: float
    text: str


Answers = dict[tuple[str, str], Answer]  # by the prompt's source and text


def answers_of_groups(groups: Iterable[Group]) -> Answers:
    """Summarize an evaluation that has just run."""
    return _answers(
        ((group.prompt.where, question(group.prompt)), [(sample.reward, sample.text) for sample in group.samples])
        for group in groups
    )


def answers_of_lines(lines: Iterable[dict[str, Any]]) -> Answers:
    """Summarize an evaluation from its file in evals/."""
    groups: dict[int, list[dict[str, Any]]] = {}
    for line in lines:
        if line.keys() >= {"group", "source", "reward", "completion"}:
            groups.setdefault(line["group"], []).append(line)
    return _answers(
        ((group[0]["source"], group[0].get("prompt", "")), [(line["reward"], line["completion"]) for line in group])
        for group in groups.values()
    )


def describe_changes(before: Answers, after: Answers) -> Iterator[str]:
    """Yield the lines to print: a few prompts with their answers, and how many prompts got better and worse."""
    changes = {key: answer.mean_reward - before[key].mean_reward for key, answer in after.items() if key in before}
    if not changes:
        for key in _evenly(sorted(after, key=lambda key: -after[key].mean_reward), EXAMPLES):
            yield from ("", excerpt(key[1]), _line("after", after[key]))
        return
    changed = sorted(filter(changes.get, changes), key=lambda key: -changes[key])
    same = sorted((key for key in changes if not changes[key]), key=lambda key: -after[key].mean_reward)
    # Those that stayed the same get one place if they are many, so that the examples do not flatter the model.
    chosen = _evenly(changed, EXAMPLES - (2 * EXAMPLES * len(same) >= len(changes)))
    for key in chosen + _evenly(same, EXAMPLES - len(chosen)):
        yield from ("", excerpt(key[1]), _line("before", before[key]), _line("after", after[key]))
    counts = Counter("better" if changes[key] > 0 else "worse" for key in changed)
    yield ""
    yield f"Held-out prompts: {counts['better']} better, {counts['worse']} worse, {len(same)} the same"


def _answers(groups: Iterable[tuple[tuple[str, str], list[tuple[float | None, str]]]]) -> Answers:
    answers = {}
    for key, samples in groups:
        if scored := [(reward, text) for reward, text in samples if reward is not None]:
            mean = fmean(reward for reward, _ in scored)
            answers[key] = Answer(mean, *min(scored, key=lambda sample: abs(sample[0] - mean)))
    return answers


def _evenly(items: list[tuple[str, str]], count: int) -> list[tuple[str, str]]:
    """Pick `count` items that are spread evenly: the middle one of each equal part."""
    count = min(count, len(items))
    return [items[len(items) * (2 * part + 1) // (2 * count)] for part in range(count)]


def _line(when: str, answer: Answer) -> str:
    mean = "" if answer.reward == answer.mean_reward else f", mean {number(answer.mean_reward, '.2f')}"
    return f"  {when:<7}[{number(answer.reward, '.2f')}{mean}] {excerpt(answer.text)}"
