"""The built-in rewards. Keyword-only parameters are options; the others come from the trainer."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from tandem.errors import InputError
from tandem.rewards.calls import RewardCall
from tandem.rewards.outcome import MetricLog
from tandem.rewards.text import Reply, conclusion, field_of, gold_formula, gold_text, gold_values, spells, text_of
from tandem.rewards.workers.pool import RewardPool

DEADLINE = 10.0
POOL_KEYWORD = "tandem_reward_pool"  # under which a run lends a built-in its workers


def math_answer(
    completions: Sequence[Reply], *, column: str = "answer", timeout: float = DEADLINE, **kwargs: Any
) -> list[float | None]:
    """1 where the final answer equals the gold one mathematically, else 0. None for an unreadable gold or time-out."""
    golds = _golds(column, completions, kwargs)
    pairs = [(text_of(completion), gold_formula(gold)) for completion, gold in zip(completions, golds, strict=True)]
    scores, timeouts = judge_each(_pool(math_answer, kwargs), pairs, timeout)
    count(math_answer, "timeouts", timeouts, kwargs)
    if unreadable := scores.count(None) - timeouts:
        count(math_answer, "unreadable_gold", unreadable, kwargs)
    return scores


def exact_match(
    completions: Sequence[Reply], *, column: str = "answer", ignore_case: bool = False, **kwargs: Any
) -> list[float | None]:
    """1 where the answer is the gold text, or one of a list of them, else 0. None where there is no gold."""
    require(isinstance(ignore_case, bool), "ignore_case", "true or false", ignore_case)
    fold = str.casefold if ignore_case else str
    scores: list[float | None] = []
    for completion, gold in zip(completions, _golds(column, completions, kwargs), strict=True):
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
    scores, timeouts = judge_each(_pool(regex, kwargs), pairs, timeout)
    count(regex, "timeouts", timeouts, kwargs)
    return scores


def think_answer_format(completions: Sequence[Reply], **kwargs: Any) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` with only white space around the two parts, else 0."""
    return [float(_is_well_formed(text_of(completion))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_tokens: int = 512, free_tokens: int = 0, **kwargs: Any
) -> list[float]:
    """0 up to `free_tokens`, then falling in a straight line to -1 at `max_tokens` and beyond."""
    require(type(free_tokens) is int and free_tokens >= 0, "free_tokens", "a whole number from 0", free_tokens)
    is_above = type(max_tokens) is int and max_tokens > free_tokens
    require(is_above, "max_tokens", f"a whole number above `free_tokens` ({free_tokens})", max_tokens)
    return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]


# Neither sympy nor a backtracking pattern can be interrupted, so they run in workers whoever calls them.
JUDGES: dict[Callable[..., Any], str] = {
    math_answer: "tandem.rewards.maths.judge:judge",
    regex: "tandem.rewards.builtin:_search",
}
READ_CONCLUSIONS = (math_answer, exact_match)


def judge_each(pool: RewardPool, pairs: list[tuple[str, str]], timeout: float) -> tuple[list[float | None], int]:
    """Score (text, reference) pairs in workers, each under its own deadline, and count the time-outs."""
    require(type(timeout) in (int, float) and 0 < timeout < math.inf, "timeout", "seconds above 0", timeout)
    scores: dict[tuple[str, str], float | None] = {}
    unjudged = list(dict.fromkeys(pairs))
    # A worker may be killed from outside, so a crash gets a second try. An answer that uses up its worker's memory or
    # stack each time is no reason to end the run: it counts as a time-out.
    for _ in range(2):
        calls = [RewardCall({"completions": [text], "reference": reference}) for text, reference in unjudged]
        outcomes = {pair: one for pair, one in zip(unjudged, pool.map(calls, timeout), strict=True) if one}
        scores |= {pair: outcome.scores[0] for pair, outcome in outcomes.items() if not outcome.failure}
        unjudged = [pair for pair, outcome in outcomes.items() if outcome.failure]
    return [scores.get(pair) for pair in pairs], sum(pair not in scores for pair in pairs)


def split_column(column: str, columns: Collection[str]) -> tuple[str, list[str]]:
    """The column that a name such as `reward_model.ground_truth` means, and the keys inside it."""
    first, *path = column.split(".")
    return (first, path) if column not in columns and first in columns else (column, [])


def _pool(builtin: Callable[..., Any], keywords: dict[str, Any]) -> RewardPool:
    return keywords.get(POOL_KEYWORD) or _lasting_pool(JUDGES[builtin])


@cache
def _lasting_pool(target: str) -> RewardPool:
    """For direct calls, as from TRL, where nobody would close it. Its idle worker ends with this process."""
    return RewardPool(target)


def count(builtin: Callable[..., Any], key: str, number: int, keywords: dict[str, Any]) -> None:
    """Add to the metric `rewards/NAME/key`, in a run of Tandem or of TRL."""
    log_metric = keywords.get("log_metric")
    if isinstance(log_metric, MetricLog):
        log_metric.count(key, number)
    elif log_metric:
        log_metric(f"rewards/{builtin.__name__}/{key}", number)


def _search(completions: list[str], reference: str) -> list[bool]:
    return [bool(re.search(reference, text)) for text in completions]


def _is_well_formed(text: str) -> bool:
    # R1-style templates put the opening tag in the prompt, and a reward never sees the rendered prompt.
    match re.split(r"(</?think>|</?answer>)", text.strip().removeprefix("<think>")):
        case [_, "</think>", between, "<answer>", answer, "</answer>", ""]:
            return not between.strip() and bool(answer.strip())
    return False


def _golds(column: str, completions: Sequence[Reply], columns: dict[str, Any]) -> Sequence[Any]:
    require(isinstance(column, str), "column", "the name of a column", column)
    if not completions:
        return []
    name, path = split_column(column, columns)
    if name not in columns:
        raise InputError(f"The data has no column {column!r}. Name the column of gold answers in the option `column`.")
    return [field_of(cell, path) for cell in columns[name]]


def require(holds: bool, option: str, expected: str, value: Any) -> None:
    """Raise InputError for an option that is not as expected."""
    if not holds:
        raise InputError(f"`{option}` must be {expected}, not {value!r:.60}")
