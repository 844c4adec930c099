"""The built-in rewards. Keyword-only parameters are options; the others come from the trainer."""

import math
import re
from collections.abc import Sequence
from typing import Any

from tandem.errors import InputError
from tandem.rewards.pool import Pool
from tandem.rewards.text import Completion, conclusion, gold_text, text_of

# Neither sympy nor a backtracking pattern can be interrupted, so they run in workers whoever calls them.
MATH = Pool("tandem.rewards.maths:judge")
SEARCH = Pool("tandem.rewards.builtin:_search")
DEADLINE = 10.0


def math_answer(
    completions: Sequence[Completion], *, column: str = "answer", timeout: float = DEADLINE, **kwargs: Any
) -> list[float | None]:
    """1 where the final answer equals the gold one mathematically, else 0. None for an unreadable gold or time-out."""
    golds = _golds(column, completions, kwargs)
    pairs = [(text_of(completion), gold_text(gold)) for completion, gold in zip(completions, golds, strict=True)]
    scores, timeouts = judge_each(MATH, pairs, timeout)
    if log_metric := kwargs.get("log_metric"):
        log_metric("rewards/math_answer/timeouts", timeouts)
        if unreadable := scores.count(None) - timeouts:
            log_metric("rewards/math_answer/unreadable_gold", unreadable)
    return scores


def exact_match(
    completions: Sequence[Completion], *, column: str = "answer", ignore_case: bool = False, **kwargs: Any
) -> list[float | None]:
    """1 where the answer is the gold text, or one of a list of them, else 0. None where there is no gold."""
    _require(isinstance(ignore_case, bool), "ignore_case", "true or false", ignore_case)
    fold = str.casefold if ignore_case else str
    scores: list[float | None] = []
    for completion, gold in zip(completions, _golds(column, completions, kwargs), strict=True):
        accepted = {fold(gold_text(one)) for one in (gold if isinstance(gold, list | tuple) else [gold])} - {""}
        scores.append(float(fold(conclusion(text_of(completion))) in accepted) if accepted else None)
    return scores


def regex(
    completions: Sequence[Completion], *, pattern: str, timeout: float = DEADLINE, **kwargs: Any
) -> list[float | None]:
    """1 where `re.search` finds the pattern, else 0. None for a time-out."""
    _require(isinstance(pattern, str), "pattern", "text", pattern)
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"`pattern` is not a regular expression: {error}") from None
    scores, timeouts = judge_each(SEARCH, [(text_of(completion), pattern) for completion in completions], timeout)
    if log_metric := kwargs.get("log_metric"):
        log_metric("rewards/regex/timeouts", timeouts)
    return scores


def think_answer_format(completions: Sequence[Completion], **kwargs: Any) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` with only white space around the two parts, else 0."""
    return [float(_is_well_formed(text_of(completion))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_tokens: int = 512, free_tokens: int = 0, **kwargs: Any
) -> list[float]:
    """0 up to `free_tokens`, then falling in a straight line to -1 at `max_tokens` and beyond."""
    _require(type(free_tokens) is int and free_tokens >= 0, "free_tokens", "a whole number from 0", free_tokens)
    is_above = type(max_tokens) is int and max_tokens > free_tokens
    _require(is_above, "max_tokens", f"a whole number above `free_tokens` ({free_tokens})", max_tokens)
    return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]


def judge_each(pool: Pool, pairs: list[tuple[str, str]], timeout: float) -> tuple[list[float | None], int]:
    """Score (text, reference) pairs in workers, each under its own deadline, and count the time-outs."""
    _require(type(timeout) in (int, float) and 0 < timeout < math.inf, "timeout", "seconds above 0", timeout)
    distinct = list(dict.fromkeys(pairs))
    outcomes = pool.map([{"completions": [text], "reference": reference} for text, reference in distinct], timeout)
    # An answer that uses up its worker's memory or stack is no reason to end the run: it counts as a time-out.
    scores = {
        pair: outcome.scores[0]
        for pair, outcome in zip(distinct, outcomes, strict=True)
        if outcome and not outcome.failure
    }
    return [scores.get(pair) for pair in pairs], sum(pair not in scores for pair in pairs)


def _search(completions: list[str], reference: str) -> list[bool]:
    return [bool(re.search(reference, text)) for text in completions]


def _is_well_formed(text: str) -> bool:
    # R1-style templates put the opening tag in the prompt, and a reward never sees the rendered prompt.
    match re.split(r"(</?think>|</?answer>)", text.strip().removeprefix("<think>")):
        case [_, "</think>", between, "<answer>", answer, "</answer>", ""]:
            return not between.strip() and bool(answer.strip())
    return False


def _golds(column: str, completions: Sequence[Completion], columns: dict[str, Any]) -> Sequence[Any]:
    _require(isinstance(column, str), "column", "the name of a column", column)
    if not completions:
        return []
    if column not in columns:
        raise InputError(f"The data has no column {column!r}. Name the column of gold answers in the option `column`.")
    return columns[column]


def _require(holds: bool, option: str, expected: str, value: Any) -> None:
    if not holds:
        raise InputError(f"`{option}` must be {expected}, not {value!r:.60}")
