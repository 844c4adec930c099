"""Checks before the run that the data has what a reward needs."""

import logging
import re
from collections.abc import Collection
from functools import partial
from typing import Any, Protocol

from tandem.errors import InputError, did_you_mean
from tandem.rewards.batch import SUPPLIED
from tandem.rewards.builtin import MATH, judge_each, math_answer
from tandem.rewards.resolve import BUILTINS
from tandem.rewards.runners import Runner
from tandem.rewards.text import gold_text

MOST_ROWS = 10_000  # read, spread evenly over the data
MOST_FORMULAS = 300  # parsed; each takes milliseconds, while plain numbers need no parsing
PLAIN_NUMBER = re.compile(r"(?:\A|####\s*)-?\d+(?:,\d{3})*(?:\.\d+)?\Z")

logger = logging.getLogger(__name__)


class Rows(Protocol):
    @property
    def columns(self) -> Collection[str]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> dict[str, Any]: ...
    def where(self, index: int, /) -> str: ...


def check_data(name: str, runner: Runner, rows: Rows) -> None:
    for parameter in runner.signature.required:
        if parameter not in SUPPLIED:
            fix = did_you_mean(parameter, [*rows.columns, *SUPPLIED]) or " Add it, or give the parameter a value."
            _require_column(name, parameter, rows, fix)
    function = getattr(runner, "function", None)
    if isinstance(function, partial) and function.func in BUILTINS.values() and "column" in function.keywords:
        column = function.keywords["column"]
        _require_column(name, column, rows, ' Name the column of gold answers in args = { column = "..." }.')
        if function.func is math_answer:
            _check_golds(name, column, function.keywords["timeout"], rows)


def _require_column(name: str, column: str, rows: Rows, fix: str) -> None:
    if column not in rows.columns:
        found = ", ".join(map(repr, rows.columns))
        raise InputError(f"The reward {name!r} needs a column {column!r}, but the data has only {found}.{fix}")


def _check_golds(name: str, column: str, timeout: float, rows: Rows) -> None:
    golds = {index: gold_text(rows[index].get(column)) for index in _spread(len(rows), MOST_ROWS)}
    formulas = list(dict.fromkeys(gold for gold in golds.values() if not PLAIN_NUMBER.search(gold)))
    tried = [formulas[index] for index in _spread(len(formulas), MOST_FORMULAS)]
    scores, _ = judge_each(MATH, [("", gold) for gold in tried], timeout)
    unreadable = {gold for gold, score in zip(tried, scores, strict=True) if score is None}
    untried = set(formulas) - set(tried)
    checked = [index for index, gold in golds.items() if gold not in untried]
    bad = [index for index in checked if golds[index] in unreadable]
    if not bad:
        return
    problem = f"The reward {name!r} cannot read the gold answer in {len(bad)} of the {len(checked)} rows it checked"
    examples = "".join(f"\n  {rows.where(index)}: {golds[index]!r:.80}" for index in bad[:5])
    if len(bad) == len(checked):
        raise InputError(f"{problem}. Is {column!r} the right column? For text answers use exact_match.{examples}")
    logger.warning("%s. Such rows score None.%s", problem, examples)


def _spread(count: int, most: int) -> list[int]:
    return list(range(count)) if count <= most else [step * (count - 1) // (most - 1) for step in range(most)]
