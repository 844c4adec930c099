"""Turns the turns of an episode into one sample, in which each sampled token is trained once, in its own context."""

import itertools
from dataclasses import replace
from typing import Any

from tandem.data.replies import opens_thinking, reply_text
from tandem.model.loading import decode
from tandem.rollout.agents.episode import Turn
from tandem.rollout.agents.messages import is_same
from tandem.types import Message, Prompt, Sample, Trajectory

SHORTEST_QUOTE = 4  # characters


def sample_of(turns: list[Turn], prompt: Prompt, tokenizer: Any) -> Sample:
    """The episode of these turns, which are in their fixed order. `prompt` is its group's.

    Turns whose tokens go on from each other form one branch. The first branch is the sample, and the others its forks.
    """
    if not turns:
        return Sample([], [], "length", messages=[], trajectory=Trajectory())
    first, last = _first_and_last(turns)
    asked = first.history[:-1]
    own_prompt = replace(prompt, ids=first.prompt_ids, content=asked)
    parents = {turn.parent for turn in turns}
    paths = [_path_to(turn) for turn in reversed(turns) if turn not in parents]
    paths.sort(key=lambda path: path[0] is not first)
    trained: set[Turn] = set()
    sample, *forks = [_branch(path, own_prompt, trained, tokenizer) for path in paths]

    known = sum(1 for _ in itertools.takewhile(bool, map(is_same, asked, last.history)))
    messages: list[Message] = last.history[min(known, len(last.history) - 1) :]
    assert sample.trajectory is not None
    return replace(
        sample,
        finish_reason=last.sample.finish_reason,
        entropy=sum(turn.sample.entropy for turn in turns),
        text=reply_text(tokenizer, last.sample.ids),
        starts_in_thinking=opens_thinking(tokenizer, last.prompt_ids),
        messages=messages,
        trajectory=replace(sample.trajectory, forks=forks, turns=len(turns)),
    )


def spans_of(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text in stretches, each with whether the model sampled it."""
    stretches = itertools.groupby(zip(sample.ids, sample.logprobs, strict=True), key=lambda pair: pair[1] is not None)
    return [(decode(tokenizer, [token for token, _ in pairs]), is_sampled) for is_sampled, pairs in stretches]


def _first_and_last(turns: list[Turn]) -> tuple[Turn, Turn]:
    """The turns whose prompt and whose reply the rewards see. They are told by content, as timing must not count."""
    followed = {turn.follows for turn in turns}
    starts = [turn for turn in turns if turn.follows is None]
    ends = [turn for turn in reversed(turns) if turn not in followed]
    first = min(starts, key=lambda turn: (not turn.is_first, any(_quotes(turn, other) for other in ends), turn.place))
    last = max(ends, key=lambda turn: (not any(_quotes(other, turn) for other in starts), turn.place))
    return first, last


def _quotes(turn: Turn, earlier: Turn) -> bool:
    """Whether a turn's prompt has a line of the earlier one's reply, as when it revises a draft."""
    lines = (line.strip() for line in earlier.history[-1]["content"].splitlines())
    return any(
        len(line) >= SHORTEST_QUOTE and line in turn.prompt_text and line not in earlier.prompt_text for line in lines
    )


def _path_to(turn: Turn) -> list[Turn]:
    path = [turn]
    while path[-1].parent:
        path.append(path[-1].parent)
    return path[::-1]


def _branch(path: list[Turn], prompt: Prompt, trained: set[Turn], tokenizer: Any) -> Sample:
    """One sequence of tokens. A turn that an earlier branch trains is only context here."""
    root, leaf = path[0], path[-1]
    if root.prompt_ids[: len(prompt.ids)] != prompt.ids:  # otherwise it shares the prompt's computation
        prompt = replace(prompt, ids=root.prompt_ids, content=root.history[:-1])
    ids = [*leaf.prompt_ids, *leaf.sample.ids][len(prompt.ids) :]
    logprobs: list[float | None] = [None] * len(ids)
    for turn in path:
        if turn not in trained:
            trained.add(turn)
            start = len(turn.prompt_ids) - len(prompt.ids)
            logprobs[start : start + len(turn.sample.ids)] = turn.sample.logprobs
    sample = Sample(ids, logprobs, leaf.sample.finish_reason, leaf.sample.weight_version)
    sample.trajectory = Trajectory(prompt, spans_of(sample, tokenizer))
    return sample
