"""The built-in rewards. Keyword-only parameters are options; the others come from the trainer."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from tandem.errors import InputError
from tandem.rewards.calls import RewardCall, report
from tandem.rewards.outcome import TIMED_OUT, Score
from tandem.rewards.text import Reply, conclusion, field_of, gold_formula, gold_text, gold_values, spells, text_of
from tandem.rewards.workers.pool import RewardPool

DEADLINE = 10.0
# Neither sympy nor a backtracking pattern can be interrupted, so they run in workers whoever calls them.
MATH_WORKERS = RewardPool("tandem.rewards.maths.judge:judge")
REGEX_WORKERS = RewardPool("tandem.rewards.builtin:_search")


def math_answer(
    completions: Sequence[Reply], *, column: str = "answer", timeout: float = DEADLINE, **kwargs: Any
) -> list[float | None]:
    """1 where the final answer equals the gold one mathematically, else 0. None for an unreadable gold or time-out."""
    golds = cells_of(column, completions, kwargs)
    pairs = [(text_of(completion), gold_formula(gold)) for completion, gold in zip(completions, golds, strict=True)]
    scores = judge_each(MATH_WORKERS, pairs, timeout)
    counts = {"unreadable_gold": scores.count(None)} if None in scores else {}
    return report("math_answer", scores, kwargs, **counts)


def exact_match(
    completions: Sequence[Reply], *, column: str = "answer", ignore_case: bool = False, **kwargs: Any
) -> list[float | None]:
    """1 where the answer is the gold text, or one of a list of them, else 0. None where there is no gold."""
    require(isinstance(ignore_case, bool), "ignore_case", "true or false", ignore_case)
    fold = str.casefold if ignore_case else str
    scores: list[float | None] = []
    for completion, gold in zip(completions, cells_of(column, completions, kwargs), strict=True):
        answer = fold(conclusion(text_of(completion)))
        matches = [answer == fold(gold_text(value)) or spells(answer, value) for value in gold_values(gold)]
        scores.append(float(any(matches)) if matches else None)
    return scores


def regex(
    completions: Sequence[Reply], *, pattern: str, timeout: float = DEADLINE, **kwargs: Any
) -> list[float | None]:
    """1 where `re.search` finds the pattern, else 0. None for a time-out."""
    require(isinstance(pattern, str), "pattern", "text", pattern)
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"`pattern` is not a regular expression: {error}") from None
    pairs = [(text_of(completion), pattern) for completion in completions]
    return report("regex", judge_each(REGEX_WORKERS, pairs, timeout), kwargs)


def think_answer_format(completions: Sequence[Reply], **kwargs: Any) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` with only white space around the two parts, else 0."""
    return [float(_is_well_formed(text_of(completion))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_tokens: int = 512, free_tokens: int = 0, **kwargs: Any
) -> list[float]:
    """0 up to `free_tokens`, then falling in a straight line to -1 at `max_tokens` and beyond."""
    require_whole_number("free_tokens", free_tokens, least=0)
    is_above = type(max_tokens) is int and max_tokens > free_tokens
    require(is_above, "max_tokens", f"a whole number above `free_tokens` ({free_tokens})", max_tokens)
    return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]


def judge_each(pool: RewardPool, pairs: list[tuple[str, str]], timeout: float) -> list[Score]:
    """Score (text, reference) pairs in workers, each under its own deadline."""
    require_seconds("timeout", timeout)
    scores: dict[tuple[str, str], Score] = {}
    unjudged = list(dict.fromkeys(pairs))
    # A worker may be killed from outside, so a crash gets a second try. An answer that uses up its worker's memory or
    # stack each time is no reason to end the run: it counts as a time-out.
    for _ in range(2):
        calls = [RewardCall({"completions": [text], "reference": reference}) for text, reference in unjudged]
        outcomes = dict(zip(unjudged, pool.map(calls, timeout), strict=True))
        scores |= {pair: outcome.scores[0] for pair, outcome in outcomes.items() if outcome.scores}
        unjudged = [pair for pair, outcome in outcomes.items() if outcome.failure]
    return [scores.get(pair, TIMED_OUT) for pair in pairs]


def close_workers() -> None:
    """End the built-ins' idle workers. A later call starts new ones."""
    MATH_WORKERS.close()
    REGEX_WORKERS.close()


def split_column(column: str, columns: Collection[str]) -> tuple[str, list[str]]:
    """Split a name such as `reward_model.ground_truth` into its column and the keys inside that column."""
    first, *path = column.split(".")
    return (first, path) if column not in columns and first in columns else (column, [])


def _search(completions: list[str], reference: str) -> list[bool]:
    return [bool(re.search(reference, text)) for text in completions]


def _is_well_formed(text: str) -> bool:
    # R1-style templates put the opening tag in the prompt, and a reward never sees the rendered prompt.
    match re.split(r"(</?think>|</?answer>)", text.strip().removeprefix("<think>")):
        case [_, "</think>", between, "<answer>", answer, "</answer>", ""]:
            return not between.strip() and bool(answer.strip())
    return False


def cells_of(column: str, completions: Sequence[Reply], columns: dict[str, Any]) -> Sequence[Any]:
    """Return the cells that the option `column` names."""
    require(isinstance(column, str), "column", "the name of a column", column)
    if not completions:
        return []
    name, path = split_column(column, columns)
    if name not in columns:
        raise InputError(f"The data has no column {column!r}. Name the right one in the option `column`.")
    return [field_of(cell, path) for cell in columns[name]]


def require(holds: bool, option: str, expected: str, value: Any) -> None:
    """Raise InputError for an option that is not as expected."""
    if not holds:
        raise InputError(f"`{option}` must be {expected}, not {value!r:.60}")


def require_seconds(option: str, value: Any) -> None:
    """Raise InputError unless an option is a finite number above 0."""
    require(type(value) in (int, float) and 0 < value < math.inf, option, "seconds above 0", value)


def require_whole_number(option: str, value: Any, least: int) -> None:
    """Raise InputError unless an option is a whole number of at least `least`."""
    require(type(value) is int and value >= least, option, f"a whole number from {least}", value)
