"""A table whose every row is known to hold a prompt."""

import logging
from collections.abc import Iterator
from itertools import islice

from tandem.data.columns import Row, cell, cells, plain, spellings
from tandem.data.content import OPTION_COLUMNS, PromptField, RowPrompt
from tandem.data.messages import is_chat
from tandem.data.table import TOO_DEEP, Table
from tandem.errors import InputError

logger = logging.getLogger(__name__)

_GOLD_NAMES = ("answer", "solution", "ground_truth", "gold", "gold_answer", "final_answer", "label", "target")


class Rows:
    """The rows of one split, all with the same columns. Made by `open_rows`."""

    def __init__(self, table: Table, field: PromptField, name: str) -> None:
        self._table = table
        self._field = field
        self.name = name  # for messages: "data.train (train.jsonl)"
        if not table.length:
            raise InputError(f"{name} has no rows. Give it at least one prompt.")
        for column in table.names:
            if not isinstance(column, str):
                raise InputError(f"{name} has a column named {column!r}. Column names must be text.")
        field.require(table.names, name)
        if missing := field.missing(table.names):
            logger.warning(
                f"{name} has no column {missing[0]!r}, so the prompt is what the environment's reset returns."
            )
        self.columns = spellings(table.names)
        self._has_options = any(column in self.columns for column in OPTION_COLUMNS)
        self._check()

    def __len__(self) -> int:
        return self._table.length

    def __getitem__(self, index: int) -> Row:
        return cells(self._table.row(range(len(self))[index]), self.columns)

    def where(self, index: int) -> str:
        """The row's place, for messages: "train.jsonl, line 12"."""
        return self._table.where(range(len(self))[index])

    def prompt(self, row: Row) -> RowPrompt:
        """The prompt of one of these rows, with its arguments for the chat template."""
        return self._field.read(row, self._has_options)

    def blocks(self) -> Iterator[list[Row]]:
        """Every row as it was read. The size of a block is part of the digest that run folders keep."""
        rows = self._table.scan(self._table.names)
        while block := list(islice(rows, 1024)):
            yield block

    def prompts(self) -> Iterator[RowPrompt]:
        """The prompt of every row, in order."""
        wanted = {plain(part) for name in self._field.columns for part in (name, name.partition(".")[0])}
        wanted.update(OPTION_COLUMNS)
        for index, row in enumerate(self._table.scan([name for name in self._table.names if plain(name) in wanted])):
            try:
                yield self._field.read(row, self._has_options)
            except InputError as error:
                raise InputError(f"{self.where(index)}: {error}") from None
            except RecursionError:  # JSON inside a text
                raise InputError(f"{self.where(index)}: {TOO_DEEP}") from None

    def _check(self) -> None:
        """A bad row must stop the run now, not at step 500."""
        replies = 0
        first = 0
        for index, prompt in enumerate(self.prompts()):
            if prompt.had_reply:
                first = first if replies else index
                replies += 1
        if replies:
            logger.warning(
                f"{self.name}: {replies:,} of {len(self):,} chats end with the assistant's reply (the first: "
                f"{self.where(first)}). It is left out of the prompt, since it would give the answer away. For the "
                "model to continue that message, set data.chat_template_args = { continue_final_message = true }."
            )
        for column in self._field.columns if self._field.template else ():
            if is_chat(cell(self._table.row(0), column)):
                logger.warning(
                    f"data.prompt_template writes the chat in the column {column!r} into the prompt as JSON, with any "
                    "assistant's reply in it. To use it as a chat, set data.prompt_column and unset the template."
                )
            if plain(column).rpartition(".")[2] in _GOLD_NAMES:
                logger.warning(
                    f"data.prompt_template puts the column {column!r} into the prompt, so the model may see the gold "
                    f"answer. If you mean the braces literally, write {{{{{column}}}}}."
                )
