"""Reads the score in a judge's reply. A judge often quotes the completion, so any doubt means no score."""

import re

from tandem.rewards.text import THINKING_CLOSES

# Not the start of 0,8 or 1e3, or of a range such as 0-10 or "0 or 1".
_NUMBER = r"(?P<score>-?(?:\d{1,9}(?:\.\d+)?|\.\d+))(?![.,e]?\d|\s*(?:[-\u2013]|or|to)\s*\d)"
_VALUE = rf"{_NUMBER}(?:[*\]}} ]*(?:(?:/|out of) *(?P<out_of>\d+(?:\.\d+)?)|(?P<percent>%)))?"
_OPENS = r"(?:\[\[|\\boxed\{)"
_DECORATION = r"[\s*#`$\"'.!\]}]*"
_LABEL = r"\b(?:score|rating|grade)\b[\s*\"']*(?:[:=>]|is\b|(?=[\d./]+[ *.]*$))[\s*$:\"']*"
LABELLED = re.compile(rf"{_LABEL}{_OPENS}?{_VALUE}", re.IGNORECASE | re.MULTILINE)
OWN_LINE = re.compile(rf"{_DECORATION}(?:final |overall )?{LABELLED.pattern}{_DECORATION}", re.IGNORECASE)
BRACKETED = re.compile(rf"{_OPENS}{_VALUE}")
ALONE = re.compile(rf"{_DECORATION}{_OPENS}?{_VALUE}{_DECORATION}")
YES_OR_NO = re.compile(rf"{_DECORATION}(yes|no){_DECORATION}", re.IGNORECASE)

ANY_SCALE = (-100.0, 100.0)


def read_score(reply: str, score_range: tuple[float, float] | None = None, in_brackets: bool = False) -> float | None:
    """Return the one score that the reply gives after any thinking, if it is in range.

    `in_brackets` says that the judge was asked for `[[8]]` or `\\boxed{8}`. Otherwise those are quotations.
    """
    verdict = THINKING_CLOSES.split(reply)[-1].strip()
    if answer := YES_OR_NO.fullmatch(verdict):
        verdict = "1" if answer[1].lower() == "yes" else "0"
    lines = [OWN_LINE.fullmatch(line) for line in verdict.split("\n")]
    # A last line that holds only the score outranks what the prose before it mentions.
    matches = list(filter(None, lines)) if lines[-1] else list(LABELLED.finditer(verdict))
    if not matches and (alone := ALONE.fullmatch(verdict)):
        matches = [alone]
    if not matches and in_brackets:
        matches = list(BRACKETED.finditer(verdict))
    if len({float(match["score"]) for match in matches}) != 1:
        return None
    lowest, highest = score_range or ANY_SCALE
    scales = {100.0 if match["percent"] else float(match["out_of"] or highest) for match in matches}
    score = float(matches[0]["score"])
    return score if lowest <= score <= highest and (not score_range or scales == {highest}) else None
