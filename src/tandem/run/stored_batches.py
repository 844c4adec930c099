"""The form in which a checkpoint holds the batches that were sampled ahead of their step.

Only the turns and the rewards are stored. Advantages and other models' log-probabilities follow from those. An episode
that a fork took from rollouts/ has no turns, and is stored with its finished rows instead.
"""

import base64
from collections.abc import Iterable
from typing import Any

from tandem.types import Batch, Episode, Group, Image, ImageFile, Prompt, Tokens, TrainRow, Turn

Stored = dict[str, Any]  # only `columns`, `extras` and the images in messages may have values that JSON lacks


def store_batch(batch: Batch) -> Stored:
    """Turn a batch into dicts and lists."""
    files: dict[str, str] = {}

    def images(given: Iterable[Image]) -> list[list[Any]]:
        files.update(
            {
                each.file.digest: base64.b64encode(each.file.data).decode()
                for each in given
                if each.file.digest not in files
            }
        )
        return [[each.start, each.length, each.file.digest] for each in given]

    def prompt(given: Prompt) -> Stored:
        return vars(given) | {"images": images(given.images)}

    def tokens(given: Tokens) -> Stored:
        return {"ids": given.ids, "images": images(given.images)}

    def episode(given: Episode) -> Stored:
        numbers = {turn: number for number, turn in enumerate(given.turns)}
        turns = []
        for turn in given.turns:
            context = turn.context.after(len(turn.parent.whole) if turn.parent else 0)
            turns.append(vars(turn) | {"context": tokens(context), "parent": turn.parent and numbers[turn.parent]})
        rows = [
            vars(row) | {"prompt": tokens(row.prompt), "images": images(row.images)} for row in given.rows if not turns
        ]
        fields = {name: value for name, value in vars(given).items() if name != "environment"}
        return fields | {"prompt": prompt(given.prompt), "turns": turns, "rows": rows}

    groups = [{"prompt": prompt(group.prompt), "samples": list(map(episode, group.samples))} for group in batch.groups]
    return vars(batch) | {"groups": groups, "image_files": files}


def load_batch(stored: Stored) -> Batch:
    """Rebuild what `store_batch` was given."""
    files = {digest: ImageFile.of(base64.b64decode(data)) for digest, data in stored["image_files"].items()}

    def with_images(fields: Stored) -> Stored:
        return fields | {
            "images": tuple(Image(start, length, files[digest]) for start, length, digest in fields["images"])
        }

    def episode(given: Stored) -> Episode:
        turns: list[Turn] = []
        for fields in given["turns"]:
            parent = None if fields["parent"] is None else turns[fields["parent"]]
            known = parent.whole if parent else Tokens([])
            turns.append(
                Turn(**fields | {"context": known.followed_by(**with_images(fields["context"])), "parent": parent})
            )
        rows = [
            TrainRow(**with_images(row) | {"prompt": Tokens(**with_images(row["prompt"]))}) for row in given["rows"]
        ]
        rebuilt: Stored = {"prompt": Prompt(**with_images(given["prompt"])), "turns": turns, "rows": rows}
        return Episode(**given | rebuilt)

    groups = [
        Group(Prompt(**with_images(group["prompt"])), list(map(episode, group["samples"])))
        for group in stored["groups"]
    ]
    return Batch(groups, stored["metrics"], stored["position"], stored["epoch"])
