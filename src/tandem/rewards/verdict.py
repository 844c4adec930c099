"""Reads the score in a judge's reply. A judge often quotes the completion, so any doubt means no score."""

import re

from tandem.rewards.text import THINKING_CLOSES, THINKING_OPENS

# Not the start of 0,8 or 1e3, or of a range such as 0-10 or "0 or 1".
_NUMBER = r"(?P<score>-?(?:\d{1,9}(?:\.\d+)?|\.\d+))(?![.,e]?\d|\s*(?:[-\u2013]|or|to)\s*\d)"
_VALUE = rf"{_NUMBER}(?:[*\]}} ]*(?:(?:/|out of) *(?P<out_of>\d+(?:\.\d+)?)|(?P<percent>%)))?"
_OPENS = r"(?:\[\[|\\boxed\{)"
_DECORATION = r"[\s*#`$\"'.!\]}]*"
_LABEL = r"\b(?:score|rating|grade)\b[\s*\"']*(?:[:=>]|is\b|(?=[\d./]+[ *.]*$))[\s*$:\"']*"
LABELLED = re.compile(rf"{_LABEL}{_OPENS}?{_VALUE}", re.IGNORECASE | re.MULTILINE)
BRACKETED = re.compile(rf"{_OPENS}{_VALUE}")
ALONE = re.compile(rf"{_DECORATION}{_OPENS}?{_VALUE}{_DECORATION}")
YES_OR_NO = re.compile(rf"{_DECORATION}(yes|no){_DECORATION}", re.IGNORECASE)

ANY_SCALE = (-100.0, 100.0)


def read_score(reply: str, score_range: tuple[float, float] | None = None, in_brackets: bool = False) -> float | None:
    """Return the one score that the reply gives after any thinking, if it is in range.

    `in_brackets` says that the judge was asked for `[[8]]` or `\\boxed{8}`. Otherwise those are quotations.
    """
    # A closing tag may be a quotation too, so only thinking that opens the reply is passed over, up to the first.
    parts = THINKING_CLOSES.split(reply)[1 if THINKING_OPENS.match(reply.lstrip()) else 0 :]
    found = [_scores_in(part.strip(), in_brackets) for part in parts]
    matches = [match for in_part in found for match in in_part]
    if len({float(match["score"]) for match in matches}) != 1 or not found[-1]:
        return None
    lowest, highest = score_range or ANY_SCALE
    scales = {100.0 if match["percent"] else float(match["out_of"] or highest) for match in matches}
    score = float(matches[0]["score"])
    return score if lowest <= score <= highest and (not score_range or scales == {highest}) else None


def _scores_in(text: str, in_brackets: bool) -> list[re.Match[str]]:
    if answer := YES_OR_NO.fullmatch(text):
        text = "1" if answer[1].lower() == "yes" else "0"
    if alone := ALONE.fullmatch(text):
        return [alone]
    return [*LABELLED.finditer(text), *(BRACKETED.finditer(text) if in_brackets else ())]
