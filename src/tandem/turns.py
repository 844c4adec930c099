"""Makes the rows to train on from an episode's turns, and turns from a row's tokens."""

from collections.abc import Iterable, Sequence

from tandem.types import FinishReason, Tokens, TrainRow, Tree, Turn


def rows_of(prompt: Tokens, turns: Sequence[Turn]) -> list[TrainRow]:
    """Join turns that continue each other's tokens into rows. Each sampled token is trained in exactly one of them."""
    rows = []
    for trained in trained_turns(turns):
        root = _path_to(trained[0])[0]
        start = prompt if root.context.starts_with(prompt) else root.context
        rest = trained[-1].whole.after(len(start))
        sampled = [False] * len(rest)
        for turn in trained:
            offset = len(turn.context) - len(start)
            sampled[offset : offset + len(turn.ids)] = [True] * len(turn.ids)
        logprobs = {"sampler": [logprob for turn in trained for logprob in turn.logprobs]}
        rows.append(TrainRow(start, rest.ids, sampled, trained[-1].weight_version, logprobs, images=rest.images))
    return rows


def trained_turns(turns: Sequence[Turn]) -> list[list[Turn]]:
    """List the turns that each row trains. A turn that an earlier row trains is only context in the later ones."""
    parents = {turn.parent for turn in turns}
    paths = [_path_to(turn) for turn in reversed(turns) if turn not in parents]
    paths.sort(key=lambda path: path[0] is not turns[0])
    seen: set[Turn] = set()
    trained = []
    for path in paths:
        trained.append([turn for turn in path if turn not in seen])
        seen.update(path)
    return trained


def _path_to(turn: Turn) -> list[Turn]:
    path = [turn]
    while path[-1].parent:
        path.append(path[-1].parent)
    return path[::-1]


def turns_of(
    prompt: Tokens, ids: list[int], logprobs: Sequence[float | None], finish_reason: FinishReason, weight_version: int
) -> list[Turn]:
    """Cut one sequence into turns. A log-probability of None marks a token that the model did not sample."""
    turns = [Turn(prompt, [], [], finish_reason, weight_version)]
    for token, logprob in zip(ids, logprobs, strict=True):
        last = turns[-1]
        if logprob is not None:
            last.ids.append(token)
            last.logprobs.append(logprob)
        elif last.ids or last.parent is None:
            turns.append(Turn(last.whole.followed_by([token]), [], [], finish_reason, weight_version, parent=last))
        else:
            last.context.ids.append(token)
    return turns


def tree_of(turns: Iterable[Turn]) -> Tree:
    """Make a row of each of a request's turns."""
    return [row for turn in turns for row in rows_of(turn.context, [turn])]
