"""Checks before the run that the data has what a reward needs."""

import logging
import re
from collections.abc import Collection
from typing import Any, Protocol

from tandem.errors import InputError, did_you_mean
from tandem.rewards.batch import ENVIRONMENTS, SUPPLIED
from tandem.rewards.builtin import MATH_WORKERS, judge_each, math_answer, split_column
from tandem.rewards.code_tests import python_tests, read_tests
from tandem.rewards.resolve import LoadedReward
from tandem.rewards.runners import InProcess
from tandem.rewards.text import field_of, gold_formula, gold_values

MOST_ROWS = 10_000  # read, spread evenly over the data
MOST_FORMULAS = 300  # parsed; each takes milliseconds, while plain numbers need no parsing
MOST_TESTS = 100  # rows whose tests are read; one row may have megabytes of them
PLAIN_NUMBER = re.compile(r"(?:\A|####\s*)-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?\Z")

logger = logging.getLogger(__name__)


class CheckedData(Protocol):
    """What the checks need of a data set."""

    @property
    def columns(self) -> Collection[str]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> dict[str, Any]: ...
    def where(self, index: int, /) -> str: ...


def check_data(reward: LoadedReward, rows: CheckedData, also_supplied: Collection[str] | None = ()) -> None:
    """Raise InputError if the reward lacks a column or all its gold answers, and warn if it lacks some."""
    name = reward.name
    runner = reward.runner
    for parameter in runner.signature.required:
        if parameter == ENVIRONMENTS and parameter in (also_supplied or ()) and not isinstance(runner, InProcess):
            raise InputError(
                f"The reward {name!r} takes `environments`, but runs in a worker process. Move it into the "
                "environment as `get_reward`, or pass it from Python."
            )
        if also_supplied is not None and parameter not in (*SUPPLIED, *also_supplied):
            fix = did_you_mean(parameter, [*rows.columns, *SUPPLIED]) or " Add it, or give the parameter a value."
            _require_column(name, parameter, rows, fix)
    if not reward.builtin or "column" not in reward.builtin.keywords:
        return
    options = reward.builtin.keywords
    if reward.builtin.func is python_tests:
        _check_tests(name, options["column"], rows)
        return
    column, path = split_column(options["column"], rows.columns)
    _require_column(name, column, rows, ' Name the right one in args = { column = "..." }.')
    cells = {index: field_of(rows[index].get(column), path) for index in _spread(len(rows), MOST_ROWS)}
    if path and cells and not any(map(gold_values, cells.values())):
        raise InputError(f"The reward {name!r} finds no {'.'.join(path)!r} in the column {column!r}. Check `column`.")
    if reward.builtin.func is math_answer:
        golds = {index: gold_formula(cell) for index, cell in cells.items()}
        _report_unreadable(name, options["column"], _readability(golds, options["timeout"]), golds, rows)


def _check_tests(name: str, option: str | list[str], rows: CheckedData) -> None:
    places = [split_column(column, rows.columns) for column in ([option] if isinstance(option, str) else option)]
    for column, _ in places:
        _require_column(name, column, rows, ' Name the right one in args = { column = "..." }.')
    for index in _spread(len(rows), MOST_TESTS):
        row = rows[index]
        try:
            read_tests([field_of(row.get(column), path) for column, path in places], row)
        except InputError as error:
            raise InputError(f"The reward {name!r} cannot read the tests in {rows.where(index)}. {error}") from None


def _require_column(name: str, column: str, rows: CheckedData, fix: str) -> None:
    if column not in rows.columns:
        found = ", ".join(map(repr, rows.columns))
        raise InputError(f"The reward {name!r} needs a column {column!r}, but the data has only {found}.{fix}")


def _readability(golds: dict[int, str], timeout: float) -> dict[int, bool]:
    """Tell for each row whether its gold answer can be read. Rows beyond `MOST_FORMULAS` formulas are left out."""
    formulas = list(dict.fromkeys(gold for gold in golds.values() if not PLAIN_NUMBER.search(gold)))
    tried = [formulas[index] for index in _spread(len(formulas), MOST_FORMULAS)]
    scores = judge_each(MATH_WORKERS, [("", gold) for gold in tried], timeout)
    unreadable = {gold for gold, score in zip(tried, scores, strict=True) if not isinstance(score, float)}
    untried = set(formulas) - set(tried)
    return {index: gold not in unreadable for index, gold in golds.items() if gold not in untried}


def _report_unreadable(
    name: str, column: str, is_readable: dict[int, bool], golds: dict[int, str], rows: CheckedData
) -> None:
    bad = [index for index, readable in is_readable.items() if not readable]
    if not bad:
        return
    problem = f"The reward {name!r} cannot read the gold answer in {len(bad)} of the {len(is_readable)} rows it checked"
    examples = "".join(f"\n  {rows.where(index)}: {golds[index]!r:.80}" for index in bad[:5])
    if any(re.search(r"\d,\d", golds[index]) for index in bad[:5]):
        examples += "\n1,5 may be one number or two. Write 1.5, or 1, 5."
    if len(bad) == len(is_readable):
        raise InputError(f"{problem}. Is {column!r} the right column? For text answers use exact_match.{examples}")
    logger.warning("%s. Such rows score None.%s", problem, examples)


def _spread(count: int, most: int) -> list[int]:
    return list(range(count)) if count <= most else [step * (count - 1) // (most - 1) for step in range(most)]
