"""The rows of one source, each of which is known to hold a prompt."""

import logging
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tandem.data.columns import Row, cell, cells, plain, spellings
from tandem.data.content import RowPrompt
from tandem.data.messages import is_chat
from tandem.data.request import DataRequest
from tandem.errors import InputError
from tandem.system.images import is_pil_image

logger = logging.getLogger(__name__)

Record = tuple[str, Any]  # a row's place, such as "train.jsonl, line 12", and its value
_GOLD_NAMES = ("answer", "solution", "ground_truth", "gold", "gold_answer", "final_answer", "label", "target")


class Rows:
    """The rows of one split, all with the same columns. Every row is checked now, so that none fails at step 500."""

    def __init__(
        self,
        rows: Sequence[Row],
        names: Collection[str],
        where: Callable[[int], str],
        request: DataRequest,
        folders: Sequence[Path] = (),
        undecoded: Sequence[Row] | None = None,
    ) -> None:
        """`names` are the columns that any row has, and `where` gives the place of a row for messages.

        `folders` has the folder of each row's file. `undecoded` is the same rows, with images that are quicker to read.
        """
        self._columns_for_rewards = rows
        self._rows = rows if undecoded is None else undecoded
        self._folders = folders
        self._request_folder = request.folder
        self._encoded: dict[int, RowPrompt] = {}  # the prompts with PIL images, which are slow to turn into files
        self.where = where
        self.field = request.field
        self.name = name = request.name
        if not len(rows):
            raise InputError(f"{name} has no rows. Give it at least one prompt.")
        self.field.require(names, name)
        if missing := self.field.missing(names):
            logger.warning(f"{name} has no column {missing[0]!r}, so the environment's reset gives the prompt.")
        self.columns = spellings(names)
        self.image_digests: list[str] = []
        replies = []
        for prompt in self.prompts():
            self.image_digests += [file.digest for file in prompt.images]
            replies += [prompt.where] * prompt.had_reply
        self._warn_of_answers_in_prompts(replies)
        for column, value in {} if self.image_digests else rows[0].items():
            if _holds_pil_image(value):
                logger.warning(f"{name}: the model will not see the images in {column!r}. Name that column `image`.")

    @classmethod
    def of(cls, records: Sequence[Record], request: DataRequest, folders: Sequence[Path] = ()) -> "Rows":
        """Rows that are held in memory."""
        places = [where for where, _ in records]
        rows = [as_row(value, request.field.columns[0], where) for where, value in records]
        return cls(rows, dict.fromkeys(name for row in rows for name in row), places.__getitem__, request, folders)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return cells(self._columns_for_rewards[index], self.columns)

    def blocks(self) -> Iterator[list[Row]]:
        """Every row as it was read. The size of a block is part of the digest that run folders keep."""
        rows = iter(self._rows)
        while block := list(islice(rows, 1 if self.image_digests else 1024)):
            yield block

    def prompts(self) -> Iterator[RowPrompt]:
        """The prompt of every row, in order."""
        return (self._read(row, index) for index, row in enumerate(self._rows))

    def prompt(self, index: int) -> RowPrompt:
        """The prompt of one row."""
        return self._read(self._rows[index], index)

    def _read(self, row: Row, index: int) -> RowPrompt:
        folder = self._folders[index] if self._folders else self._request_folder
        prompt = self._encoded.get(index) or self.field.read(row, self.where(index), folder)
        if not (prompt.images and _holds_pil_image(row)):
            return prompt
        self._encoded[index] = prompt
        return replace(prompt, content=deepcopy(prompt.content))

    def _warn_of_answers_in_prompts(self, replies: list[str]) -> None:
        if replies:
            logger.warning(
                f"{self.name}: {len(replies):,} of {len(self):,} chats end with the assistant's reply (the first: "
                f"{replies[0]}). It is left out of the prompt, since it would give the answer away. For the model "
                "to continue that message, set data.chat_template_args = { continue_final_message = true }."
            )
        for column in self.field.columns if self.field.template else ():
            if is_chat(cell(self[0], column)):
                logger.warning(
                    f"data.prompt_template writes the chat in the column {column!r} into the prompt as JSON, with any "
                    "assistant's reply in it. To use it as a chat, set data.prompt_column and unset the template."
                )
            if plain(column).rpartition(".")[2] in _GOLD_NAMES:
                logger.warning(
                    f"data.prompt_template puts the column {column!r} into the prompt, so the model may see the gold "
                    f"answer. If you mean the braces literally, write {{{{{column}}}}}."
                )


def _holds_pil_image(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return is_pil_image(value) or any(map(_holds_pil_image, parts))


def as_row(value: Any, prompt_column: str, where: str) -> Row:
    """The value as a row. Bare text or a bare message list is a row with one column."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, str | list | tuple):
        return {prompt_column: value}
    raise InputError(f"{where}: {reprlib.repr(value)} is not a row. Use an object with columns, text or chat messages.")
