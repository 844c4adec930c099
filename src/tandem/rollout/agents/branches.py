"""Turns the turns of an episode into one sample, in which each sampled token is trained once, in its own context."""

import itertools
from dataclasses import replace
from typing import Any

from tandem.data.replies import opens_thinking, reply_text
from tandem.model.loading import decode
from tandem.rollout.agents.episode import Exchange
from tandem.rollout.agents.messages import is_same
from tandem.types import Episode, Prompt, Spans, TrainRow

SHORTEST_QUOTE = 4  # characters


def episode_of(turns: list[Exchange], prompt: Prompt, tokenizer: Any) -> Episode:
    """Make the episode of these turns, which are in their fixed order. `prompt` is its group's."""
    if not turns:
        return Episode(prompt, [], "length", messages=[], spans=[])
    first, last = _first_and_last(turns)
    asked = first.history[:-1]
    known = sum(1 for _ in itertools.takewhile(bool, map(is_same, asked, last.history)))
    episode = Episode(
        replace(prompt, ids=first.prompt_ids, content=asked),
        [first.sample, *(turn.sample for turn in turns if turn is not first)],
        last.sample.finish_reason,
        reply_text(tokenizer, last.sample.ids),
        last.history[min(known, len(last.history) - 1) :],
        opens_thinking(tokenizer, last.prompt_ids),
    )
    episode.spans = [spans_of(row, tokenizer) for row in episode.rows]
    return episode


def spans_of(row: TrainRow, tokenizer: Any) -> Spans:
    """Decode a row in stretches, each with whether the model sampled it."""
    stretches = itertools.groupby(zip(row.ids, row.sampled, strict=True), key=lambda pair: pair[1])
    return [(decode(tokenizer, [token for token, _ in pairs]), is_sampled) for is_sampled, pairs in stretches]


def _first_and_last(turns: list[Exchange]) -> tuple[Exchange, Exchange]:
    """The turns whose prompt and whose reply the rewards see. They are told by content, as timing must not count."""
    followed = {turn.follows for turn in turns}
    starts = [turn for turn in turns if turn.follows is None]
    ends = [turn for turn in reversed(turns) if turn not in followed]
    first = min(starts, key=lambda turn: (not turn.is_first, any(_quotes(turn, other) for other in ends), turn.place))
    last = max(ends, key=lambda turn: (not any(_quotes(other, turn) for other in starts), turn.place))
    return first, last


def _quotes(turn: Exchange, earlier: Exchange) -> bool:
    """Whether a turn's prompt has a line of the earlier one's reply, as when it revises a draft."""
    lines = (line.strip() for line in earlier.history[-1]["content"].splitlines())
    return any(
        len(line) >= SHORTEST_QUOTE and line in turn.prompt_text and line not in earlier.prompt_text for line in lines
    )
