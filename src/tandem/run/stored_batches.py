"""The form in which a checkpoint holds the batches that were sampled ahead of their step.

Only the turns and the rewards are stored. Advantages and other models' log-probabilities follow from those. An episode
that a fork took from rollouts/ has no turns, and is stored with its finished rows instead.
"""

import base64
from typing import Any

from tandem.turns import rows_of
from tandem.types import Batch, Episode, Group, Image, ImageFile, Prompt, Tokens, TrainRow, Turn

Stored = dict[str, Any]  # only `columns`, `extras` and the images in messages may have values that JSON lacks
Files = dict[str, ImageFile]  # by digest


def store_batch(batch: Batch) -> Stored:
    """Turn a batch into dicts and lists. Each image's file is in it once."""
    files: Files = {}
    groups = [
        {"prompt": _fields(group.prompt, files), "samples": [_store(sample, files) for sample in group.samples]}
        for group in batch.groups
    ]
    encoded = {digest: base64.b64encode(file.data).decode() for digest, file in files.items()}
    return vars(batch) | {"groups": groups, "image_files": encoded}


def load_batch(stored: Stored) -> Batch:
    """Rebuild what `store_batch` was given."""
    files = {digest: ImageFile(digest, base64.b64decode(data)) for digest, data in stored["image_files"].items()}
    groups = [
        Group(Prompt(**_with_images(group["prompt"], files)), [_load(sample, files) for sample in group["samples"]])
        for group in stored["groups"]
    ]
    return Batch(groups, stored["metrics"], stored["position"], stored["epoch"])


def _store(episode: Episode, files: Files) -> Stored:
    numbers = {turn: number for number, turn in enumerate(episode.turns)}
    turns = []
    for turn in episode.turns:
        added = turn.context.after(len(turn.parent.whole) if turn.parent else 0)
        turns.append(vars(turn) | {"context": _fields(added, files), "parent": turn.parent and numbers[turn.parent]})
    fields = {name: value for name, value in vars(episode).items() if name != "environment"}
    rows = [] if turns else [_fields(row, files) | {"prompt": _fields(row.prompt, files)} for row in episode.rows]
    return fields | {"prompt": _fields(episode.prompt, files), "turns": turns, "rows": rows}


def _load(stored: Stored, files: Files) -> Episode:
    turns: list[Turn] = []
    for fields in stored["turns"]:
        parent = None if fields["parent"] is None else turns[fields["parent"]]
        context = (parent.whole if parent else Tokens([])).followed_by(**_with_images(fields["context"], files))
        turns.append(Turn(**fields | {"context": context, "parent": parent}))
    rows = [
        TrainRow(**_with_images(fields | {"prompt": Tokens(**_with_images(fields["prompt"], files))}, files))
        for fields in stored["rows"]
    ]
    prompt = Prompt(**_with_images(stored["prompt"], files))
    rebuilt: Stored = {"prompt": prompt, "turns": turns, "rows": rows or rows_of(prompt.tokens, turns)}
    return Episode(**stored | rebuilt)


def _fields(value: Prompt | Tokens | TrainRow, files: Files) -> Stored:
    """Return a value's fields, with its images named by their digests. Their files are added to `files`."""
    files |= {image.file.digest: image.file for image in value.images}
    return vars(value) | {"images": [[image.start, image.length, image.file.digest] for image in value.images]}


def _with_images(fields: Stored, files: Files) -> Stored:
    return fields | {"images": tuple(Image(start, length, files[digest]) for start, length, digest in fields["images"])}
