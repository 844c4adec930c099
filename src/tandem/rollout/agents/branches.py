"""Makes one episode of an agent's turns, which may belong to several chats and to several branches of each."""

import itertools
from dataclasses import replace
from typing import Any

from tandem.model.loading import decode
from tandem.rollout.agents.messages import is_same
from tandem.rollout.agents.tasks import Place
from tandem.rollout.agents.trajectory import ChatTurn, Trajectory
from tandem.turns import rows_of
from tandem.types import Episode, Spans, TrainRow


def episode_of(trajectory: Trajectory, turns: list[ChatTurn]) -> Episode:
    """Make the episode of a trajectory's finished turns. Rewards get the first prompt, and the last call's chat."""
    prompt = trajectory.group.prompt
    if not turns:
        return Episode(prompt, [], "length", messages=[], spans=[])
    first, last = _first(trajectory, turns), _last(trajectory, turns)
    if any(turn.sampled.reward is not None for turn in turns):  # what comes after a turn now counts for it
        turns = _in_order_of_play(turns)
        first = turns[0]
    asked = first.history[:-1]  # empty for the default agent, which leaves the prompt as it is
    known = sum(1 for _ in itertools.takewhile(bool, map(is_same, asked, last.history)))
    episode = Episode(
        replace(prompt, ids=first.context.ids, images=first.context.images, content=asked) if asked else prompt,
        [first.sampled, *(turn.sampled for turn in turns if turn is not first)],
        last.sampled.finish_reason,
        last.reply.text,
        starts_in_thinking=last.reply.starts_in_thinking,
    )
    episode.rows = rows_of(episode.prompt.tokens, episode.turns)
    if not isinstance(episode.prompt.content, str):
        episode.messages = last.history[min(known, len(last.history) - 1) :]
    if asked:
        episode.spans = [spans_of(row, trajectory.group.format.tokenizer) for row in episode.rows]
    return episode


def spans_of(row: TrainRow, tokenizer: Any) -> Spans:
    """Decode a row in stretches, each with whether the model sampled it."""
    stretches = itertools.groupby(zip(row.ids, row.sampled, strict=True), key=lambda pair: pair[1])
    return [(decode(tokenizer, [token for token, _ in pairs]), is_sampled) for is_sampled, pairs in stretches]


def _in_order_of_play(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Sort turns by their place in the agent's program, but none before the turn that it follows."""
    places: dict[ChatTurn, Place] = {}
    for turn in turns:
        places[turn] = max(turn.place, places[turn.follows]) if turn.follows else turn.place
    return sorted(turns, key=places.__getitem__)


def _first(trajectory: Trajectory, turns: list[ChatTurn]) -> ChatTurn:
    """Find the turn on the row's own prompt, or else the first call. Times of arrival must not reorder the rows."""

    def rank(turn: ChatTurn) -> tuple[Any, ...]:
        has_question = any(message in turn.history for message in trajectory.group.messages[-1:])
        return not turn.is_first, turn.place if turn.caller else (), not has_question

    starts = [turn for turn in turns if turn.follows is None]
    return min(starts, key=rank) if len(starts) > 1 else starts[0]


def _last(trajectory: Trajectory, turns: list[ChatTurn]) -> ChatTurn:
    """Find the end of the last call's chat. Of branches that were played side by side, it is the longest."""
    start_of: dict[ChatTurn, ChatTurn] = {}
    for turn in turns:
        start_of[turn] = start_of[turn.follows] if turn.follows else turn
    start = start_of[max(reversed(turns), key=lambda turn: turn.place)]
    followed = {turn.follows for turn in turns}
    ends = [turn for turn in reversed(turns) if start_of[turn] is start and turn not in followed]
    return max(ends, key=lambda turn: turn.place if turn.caller is trajectory.task else ())
