"""Compares final answers with math-verify. Only workers import this: sympy is slow to load and cannot be stopped."""

import logging
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from tandem.rewards.maths import extraction
from tandem.rewards.maths.extraction import bare
from tandem.rewards.maths.notation import as_latex, has_words, normalize, split_unit
from tandem.rewards.text import conclusion

# It quotes completions, and warns that its own time-outs are off. The pool's deadline replaces those.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)

# Its own removal of units would also take the i from 7 - i, and the ab from 2ab.
LATEX = LatexExtractionConfig(
    boxed_match_priority=-1,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False, boxed="none"),
)
LONGEST_ANSWER = 2000  # characters; more is a model that loops, which must score 0 and not time out
TWO_NUMBERS_OR_ONE = re.compile(r"-?\d+,\d+%?")
UNSOLVED = re.compile(r"-?[\d.]+\*?[a-z](?:[-+*/^][\d.]+)*|[a-z](?:[-+*/^][\d.]+)+")  # "2x = 18" does not answer 18
CLOCK_TIME = re.compile(r"0?(\d{1,2}:[0-5]\d(?::[0-5]\d)?)")
# The parser would do arithmetic on a date, on degrees and minutes, and on numbers with only space between them.
NO_FORMULA = re.compile(r"\A\d+([-/.])\d+\1\d+\Z|\d['°] ?\d|(?<![\w^_.])[\d.]+ +\d|\.\.\.\Z|\AN/A\Z")


@dataclass(frozen=True)
class _Answer:
    """A value, or several, each with its unit."""

    values: tuple[str, ...]
    units: tuple[str, ...]
    is_typeset: bool
    is_labelled: bool  # as in "(a) 3 (b) 4"


def judge(completions: list[str], reference: str) -> list[float | None]:
    """1 or 0 for each completion; None if the gold answer cannot be read for certain."""
    gold_text = normalize(conclusion(reference))
    marked = extraction.marked_answer(gold_text)
    span = gold_text if marked is None else marked
    letter, span = _gold_choice(span)
    words = _gold_words(span, reference) if not letter else None
    gold = None if words else _read_gold(span)
    if not (letter or words or gold):
        return [None] * len(completions)
    return [float(_is_right(normalize(conclusion(text)), letter, words, gold)) for text in completions]


def _gold_choice(span: str) -> tuple[str | None, str]:
    """Split a gold answer such as "B" or "(B) 12" into its letter, if it has one, and its value."""
    chosen = extraction.choice(span)
    if not chosen or "\n" in span or re.match(r"A: |\([a-z]\) .*\([a-z]\)", bare(span)):
        return None, span
    return chosen[0], chosen[1] or span


def _gold_words(span: str, reference: str) -> str | None:
    """Read a gold answer in words. Only yes, no, true, false and `\\text` count, so a wrong column is noticed."""
    words = bare(span).casefold()
    is_text = "\\text" in reference and re.fullmatch(r"[^\W\d]{2}(?:[^\W\d]|[ '-])*", words)
    return words if is_text or words in ("yes", "no", "true", "false") else None


def _read_gold(span: str) -> _Answer | None:
    gold = _read(span) or _read(extraction.announced_formula(span) or extraction.only_formula(span, is_gold=True))
    if not gold or any(TWO_NUMBERS_OR_ONE.fullmatch(one) or re.fullmatch(r"\d+-\d+", one) for one in gold.values):
        return None
    values = tuple(value.removesuffix("%") for value in gold.values)
    return gold if _clock_time(gold) or _parse(gold, values) is not None else None


def _is_right(text: str, letter: str | None, words: str | None, gold: _Answer | None) -> bool:
    marked = extraction.marked_answer(text)
    stated = marked if marked is not None else extraction.announced(text) or text
    if words:
        return bare(re.split(r"(?i)\n|[.!] |, (?!yes|no\b|or\b|true|false)", stated)[0]).rstrip("!").casefold() == words
    chosen = extraction.choice(stated)
    if letter and marked is None:
        chosen = chosen or extraction.choice(extraction.closing_choice(text))
    if letter and chosen:
        return chosen[0] == letter
    if marked is None:
        answer = (None if "\n" in text else _read(text)) or _read(extraction.final_formula(text))
    else:
        answer = _read(marked) or _read(extraction.only_formula(bare(marked), is_gold=False))
    if chosen and chosen[1] and re.match(r"\(?[A-J][).:]", bare(stated)):  # "(B) 12", where the gold is 12
        answer = _read(chosen[1]) or answer
    return gold is not None and answer is not None and _agree(gold, answer)


def _read(span: str) -> _Answer | None:
    """Read the values and units of a span. Returns None if it holds anything else."""
    if len(span) > LONGEST_ANSWER:
        return None
    parts = [split_unit(part) for part in extraction.split_parts(bare(span))]
    if not parts or any(has_words(value) for value, _ in parts) or re.match(r"A: ", span):
        return None
    values, units = zip(*parts, strict=True)
    return _Answer(values, units, bool(re.search(extraction.DELIMITED, span)), bare(span).startswith(("(a)", "(i)")))


def _agree(gold: _Answer, answer: _Answer) -> bool:
    if all(gold.units) and all(answer.units) and set(gold.units) != set(answer.units):
        return False
    if _clock_time(gold):
        return _clock_time(gold) == _clock_time(answer)
    expected = gold.values
    given = tuple(_side_to_compare(value, gold) for value in answer.values)
    if len(given) == 1 and TWO_NUMBERS_OR_ONE.fullmatch(given[0]) and not re.search(r"[,;]", ",".join(expected)):
        given = (given[0].replace(",", "."),)
    if len(expected) == len(given) == 1 and "%" in (expected[0][-1:], given[0][-1:]):
        return any(_equal(_parse(gold, (a,)), _parse(answer, (b,))) for a, b in _percentages(expected[0], given[0]))
    names = {value.partition("=")[0].strip() for value in expected if "=" in value}
    has_order = gold.is_labelled or (len(names) == len(expected) and "=" not in "".join(given))
    if len(expected) > 1 and (has_order or (len(given) == 1 and given[0].startswith("("))):
        expected = (f"({', '.join(value.rpartition('=')[2] for value in expected)})",)
    return _equal(_parse(gold, expected), _parse(answer, given))


def _percentages(expected: str, given: str) -> list[tuple[str, str]]:
    """List the pairs to compare where a side ends in %. 12.5% may be written 12.5 or 0.125, but 0.5 is not 0.5%."""

    def as_fraction(value: str) -> str:
        return rf"\frac{{{value[:-1].rpartition('=')[2]}}}{{100}}" if value.endswith("%") else value

    numbers = (expected.removesuffix("%"), given.removesuffix("%"))
    if expected.endswith("%") and given.endswith("%"):
        return [numbers]
    fractions = (as_fraction(expected), as_fraction(given))
    return [fractions] if given.endswith("%") and re.match(r"-?0?\.", given) else [fractions, numbers]


def _side_to_compare(value: str, gold: _Answer) -> str:
    """Pick the side of "9 * 2 = 18" or "1/3 ≈ 0.33" that is to be compared with this gold answer."""
    sides = value.split(r"\approx")
    if re.fullmatch(r"[-\d.%]+", gold.values[0]) and len(gold.values) == 1:
        working, _, result = sides[-1].rpartition("=")
        if UNSOLVED.fullmatch(working.replace(" ", "")):
            return working.strip()
        return sides[-1].strip() if re.search(r"[,<>!]|\\[lgn]e", sides[-1]) else result.strip()
    return next((side for side in sides if re.search(r"\d|\\pi", side)), sides[-1]).strip()


def _clock_time(answer: _Answer) -> str | None:
    """Return the answer as a time of day, if it is one. Read as a ratio, 4:30 would equal 2:15."""
    match = CLOCK_TIME.fullmatch(", ".join(answer.values))
    return match[1] if match else None


def _parse(answer: _Answer, values: tuple[str, ...]) -> Any:
    if any(NO_FORMULA.search(value) for value in values):
        return None
    return _parse_latex(", ".join(as_latex(value, answer.is_typeset) for value in values))


@lru_cache(maxsize=1024)
def _parse_latex(latex: str) -> Any:
    """Parse a whole formula into a sympy object, or return None."""
    if re.fullmatch(r"-?\d+", latex):  # most answers, and far quicker
        return sympy.Integer(int(latex))
    found = parse(f"$${latex}$$", [LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _equal(gold: Any, answer: Any) -> bool:
    if isinstance(gold, sympy.Integer) and isinstance(answer, sympy.Integer):
        return bool(gold == answer)
    if gold is None or answer is None or not verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None):
        return False
    # math-verify's tolerances are absolute, so to it all tiny numbers are equal.
    expected = sorted(_numbers(gold))
    given = sorted(_numbers(answer))
    if len(expected) != len(given):
        return True
    return all(
        min(abs(a), abs(b)) > 1e-3 or abs(a - b) <= 1e-3 * max(abs(a), abs(b))
        for a, b in zip(expected, given, strict=True)
    )


def _numbers(value: Any) -> list[Any]:
    """List the real numbers that an answer consists of, as sympy floats, which do not underflow."""
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs)
    if isinstance(value, sympy.Interval):
        return _numbers(value.start) + _numbers(value.end)
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        return [number for item in value for number in _numbers(item)]
    if isinstance(value, sympy.Expr) and value.is_number:
        return [part for part in value.doit().evalf().as_real_imag() if part.is_Number and part.is_finite]
    return []


judge([r"The answer is $\frac{x^2}{2}$"], "x + 1")  # the first parse is slow, and must not count against a deadline
