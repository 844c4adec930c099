"""The form in which a checkpoint holds the batches that were sampled ahead of their step.

Only the turns and the rewards are stored. Advantages and other models' log-probabilities follow from those. An episode
that a fork took from rollouts/ has no turns, and is stored with its finished rows instead.
"""

from typing import Any

from tandem.types import Batch, Episode, Group, Prompt, Tokens, TrainRow, Turn

Stored = dict[str, Any]  # only `columns` and `extras` may have values that JSON lacks


def store_batch(batch: Batch) -> Stored:
    """Turn a batch into dicts and lists."""
    groups = [{"prompt": vars(group.prompt), "samples": list(map(_store, group.samples))} for group in batch.groups]
    return vars(batch) | {"groups": groups}


def load_batch(stored: Stored) -> Batch:
    """Rebuild what `store_batch` was given."""
    groups = [Group(Prompt(**group["prompt"]), list(map(_load, group["samples"]))) for group in stored["groups"]]
    return Batch(groups, stored["metrics"], stored["position"], stored["epoch"])


def _store(episode: Episode) -> Stored:
    numbers = {turn: number for number, turn in enumerate(episode.turns)}
    turns = []
    for turn in episode.turns:
        known = len(turn.parent.whole) if turn.parent else 0
        turns.append(vars(turn) | {"context": turn.context.ids[known:], "parent": turn.parent and numbers[turn.parent]})
    fields = {name: value for name, value in vars(episode).items() if name != "environment"}
    rows = [] if turns else [vars(row) | {"prompt": row.prompt.ids} for row in episode.rows]
    return fields | {"prompt": vars(episode.prompt), "turns": turns, "rows": rows}


def _load(stored: Stored) -> Episode:
    turns: list[Turn] = []
    for fields in stored["turns"]:
        parent = None if fields["parent"] is None else turns[fields["parent"]]
        known = parent.whole if parent else Tokens([])
        turns.append(Turn(**fields | {"context": known.followed_by(fields["context"]), "parent": parent}))
    rows = [TrainRow(**fields | {"prompt": Tokens(fields["prompt"])}) for fields in stored["rows"]]
    rebuilt: Stored = {"prompt": Prompt(**stored["prompt"]), "turns": turns, "rows": rows}
    return Episode(**stored | rebuilt)
