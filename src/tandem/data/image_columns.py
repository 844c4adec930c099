"""The columns `image` and `images`, which are read as TRL reads them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tandem.data.columns import cells
from tandem.data.messages import image_parts, is_empty, joined, parse_literal
from tandem.errors import InputError
from tandem.system.images import read_image
from tandem.types import ImageFile, Message


def column_images(row: Mapping[str, Any], folder: Path) -> list[ImageFile]:
    """Read the images in a row's `images`, or else the one in its `image`."""
    for name, value in cells(row, ("images", "image")).items():
        if isinstance(value, str) and value.startswith("["):  # a list, as a CSV file holds it
            value = listed if isinstance(listed := parse_literal(value), list) else value
        given = [
            each for each in (value if isinstance(value, list | tuple | np.ndarray) else [value]) if not is_empty(each)
        ]
        try:
            if given:
                return [read_image(each, folder) for each in given]
        except InputError as error:
            raise InputError(
                f"in the column {name!r}, {error} If it is not for the model, rename the column."
            ) from None
    return []


def with_images(content: str | list[Message], files: Sequence[ImageFile]) -> str | list[Message]:
    """Put images into a chat's empty image parts, or else before the first user's text. Text becomes a chat."""
    if not files:
        return content
    chat: list[Message] = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if parts := image_parts(chat):
        places = [part for part in parts if "image" not in part]
        if len(places) != len(files):
            raise InputError(
                f'the row has {len(files)} image(s) in its column, and {len(places)} part(s) {{"type": "image"}} '
                "without an image. Make the two numbers equal."
            )
        for place, file in zip(places, files, strict=True):
            place["image"] = file
        return chat
    first = next((message for message in chat if message["role"] == "user"), None)
    if first is None:
        raise InputError("the row has images, and no message of a user to put them in. Add one.")
    first["content"] = joined([{"type": "image", "image": file} for file in files], first["content"])
    return chat


def undecoded(dataset: Any) -> Any:
    """Return a view of a `datasets` set whose images stay the bytes of their files."""
    view = dataset.with_format(None)  # it has features of its own
    for feature in _leaves(view.info.features):
        if type(feature).__name__ == "Image":
            feature.decode = False
    return view


def _leaves(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict):
        for inner in feature.values():
            yield from _leaves(inner)
    elif hasattr(feature, "feature"):  # a list
        yield from _leaves(feature.feature)
    else:
        yield feature
