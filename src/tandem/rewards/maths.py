"""Compares final answers with math-verify. Only workers import this: sympy is slow to load and cannot be stopped."""

import logging
import re
from functools import lru_cache
from typing import Any

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from tandem.rewards.text import conclusion

# It warns that its own time-outs are off. They rely on signals and score 0; the pool's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

TARGETS = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
PLUS_MINUS = r"(?:±|\+/-|\\pm(?![a-z]))"
WORD = re.compile(r"(?<!\S)(?!(?:sin|cos|tan|log)\b)(?:[a-z']{3,}|is|it|so)(?![^\s.,:!?])", re.IGNORECASE)
DELIMITED = re.compile(r"\$\$.+?\$\$|(?<!\\)\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]", re.DOTALL)
# How people type what math-verify reads only as LaTeX. It would take the 1 out of "1 1/2".
SPELLINGS = [
    ("\N{MINUS SIGN}", "-"),
    (r"(?<![\w)])\*\*([^*\n]+)\*\*", r" \1 "),  # bold, but not 2**3
    (r"(?:\^|(?<=[\w)])\*\*)(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<=\d)[eE]([-+]?\d+)\b", r"\\times10^{\1}"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    (r"\A[A-Z]:", ""),  # "A: 18"
]


def judge(completions: list[str], reference: str) -> list[float | None]:
    """1 or 0 for each completion; None if the gold answer cannot be read."""
    gold = _read(reference)
    return [None if gold is None else float(_equal(gold, _read(text))) for text in completions]


@lru_cache(maxsize=1024)
def _read(text: str) -> Any:
    """The final answer as a sympy object, or None."""
    text = _marked_answer(conclusion(text))
    for pattern, replacement in SPELLINGS:
        text = re.sub(pattern, replacement, text).strip()
    if "\\boxed" not in text:
        text = rf"\boxed{{{_as_latex(text)}}}" if _is_formula(text) else _delimit_formulas(text)
    found = parse(text, TARGETS, fallback_mode="no_fallback", parsing_timeout=None)
    return found[0] if found else None


def _marked_answer(text: str) -> str:
    """What the last `####` marks, as in GSM8K, unless it is a Markdown heading or a box follows."""
    _, mark, rest = text.rpartition("####")
    line, _, later = rest.strip().partition("\n")
    if not mark or "\\boxed" in rest:
        return text
    return line if _is_formula(line.strip("* ")) or (re.search(r"\d", line) and not later) else text


def _is_formula(text: str) -> bool:
    """Whether the text is bare mathematics, of which math-verify alone would pick out one number."""
    outside_braces = re.sub(r"\{[^{}]*\}", "{}", text)
    return bool(text) and "\n" not in text.strip() and not DELIMITED.search(text) and not WORD.search(outside_braces)


def _as_latex(formula: str) -> str:
    formula = re.sub(r"\\?[$€£]", "", formula).rstrip(".")
    return re.sub(PLUS_MINUS, r"\\pm ", formula)


def _delimit_formulas(prose: str) -> str:
    """Put the formulas of a sentence between delimiters, where math-verify looks for them, and drop currency signs."""

    def delimit(match: re.Match[str]) -> str:
        token = match["token"]
        if token is None:
            return match[0]
        is_formula = re.search(rf"{PLUS_MINUS}|\\[a-z]|\^", token)
        return rf"\({_as_latex(token)}\)" if is_formula else re.sub(r"\\?\$", "", token)

    token = rf"(?:{PLUS_MINUS}\s*)?[^\s$]*[^\s$.,](?=[.,]?(?:\s|$))|\\?\$(?=\d)"
    return re.sub(rf"{DELIMITED.pattern}|(?<![^\s(=-])(?P<token>{token})", delimit, prose, flags=re.DOTALL)


def _equal(gold: Any, answer: Any) -> bool:
    if answer is None or not verify(gold, answer, timeout_seconds=None):
        return False
    # math-verify's tolerances are absolute, so to it all tiny numbers are equal.
    expected, given = sorted(_magnitudes(gold)), sorted(_magnitudes(answer))
    if len(expected) != len(given):
        return True
    return all(min(a, b) > 1e-3 or abs(a - b) <= 1e-3 * max(a, b) for a, b in zip(expected, given, strict=True))


def _magnitudes(value: Any) -> list[Any]:
    """The sizes of the numbers that an answer consists of, as sympy floats, which do not underflow."""
    if isinstance(value, sympy.Eq):
        return _magnitudes(value.rhs)
    if isinstance(value, sympy.Interval):
        return _magnitudes(value.start) + _magnitudes(value.end)
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        return [size for item in value for size in _magnitudes(item)]
    if isinstance(value, sympy.Expr) and value.is_number:
        size = abs(value.doit().evalf())
        return [size] if size.is_Number and size.is_finite else []
    return []


judge([r"The answer is $\frac{x^2}{2}$"], "x + 1")  # the first parse is slow, and must not count against a deadline
