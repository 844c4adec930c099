"""Rewrites the ways in which people type mathematics as plain LaTeX, and parts a value from its unit.

math-verify skips what it does not know: alone, it reads 3√5 as 3 and 12 500 as 512.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+\}"
FUNCTION = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?(?=\s*[(^\\]|\s+\w\b)|log|ln|exp|sqrt)(?![a-z])"
PRODUCT = r"(?:abcd?|xyz|pqr|[A-E]{3,5})\b"  # of variables, or of the choices in a multiple-choice question
# Three letters or more, or a letter that is not Latin. Two are rather a product, as in xy - 1, unless a value follows.
WORD = (
    rf"(?<![\\a-zA-Z])(?!{FUNCTION}|{PRODUCT})"
    r"(?:(?<![\d}])[a-zA-Z]{3}|[a-zA-Z]{4}|[a-zA-Z]{2}:? -?\d|(?i:is|it|so|no|on|to|na)\b)|[^\W\d_a-zA-Z]"
)
SCALES = {
    r"hundred": 2,
    r"thousand|тысяч\w*|千(?![米克瓦卡])": 3,
    r"万": 4,
    r"mill?i[oó]n(?:s|en|es|[ei])?|millón|milh(?:ão|ões)|миллион\w*|млн": 6,
    r"亿|億": 8,
    r"billions?|milliard(?:s|en?)?|миллиард\w*|млрд": 9,
    r"trillions?": 12,
}
# Each unit's spellings. Two answers that name different ones of these differ; other words are ignored.
UNITS = (
    "mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "dm", "m|met(?:er|re)s?", "km|kilomet(?:er|re)s?", "nm",
    "in|inch(?:es)?", "ft|foot|feet", "yds?|yards?", "mi|miles?", "mg|milligrams?", "g|grams?", "kg|kilograms?",
    "oz|ounces?", "lbs?|pounds?", "m[lL]|millilit(?:er|re)s?", "[lL]|lit(?:er|re)s?", "gal|gallons?", "ms",
    "s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "yrs?|years?", "dollars?",
    "cents?", "°|deg|degrees?", "rad|radians?", "AM", "PM", "N", "J", "kJ", "W", "kW", "V", "eV", "K", "Hz", "Pa",
)  # fmt: skip
SHORT_UNIT = rf"(?:{'|'.join(UNITS)}|[KMGT][Bb]|sq|cu|st|nd|rd|th)(?![a-zA-Z])"
POWER = r"(?:\s*\^\s*(?:\{-?\d\}|\d))?"
UNIT_WORD = (
    rf"(?:°\s*[CF]\b|°|{SHORT_UNIT}|(?!{FUNCTION}|{PRODUCT})[a-zA-Z]{{3,}}|of\b|[a-zA-Z]*[^\W\d_a-zA-Z][^\W\d_]*)"
)
UNIT = rf"{UNIT_WORD}\.?{POWER}(?:(?:\s*(?:/|\\cdot)\s*|[\s-]+){UNIT_WORD}\.?{POWER}){{0,4}}"
WITH_UNIT = re.compile(rf"(.*?(?:[\d)}}%]|\\pi\b))(\s*)(?:({UNIT})|\(\s*({UNIT})\s*\))", re.DOTALL)
CHANGES_VALUE = r"(?:halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred)ths|factorial)\b"
NO_UNIT = re.compile(rf"\b(?:(?:or|and|not|than|least|most)\b|{CHANGES_VALUE})")
OPERATIONS = {"plus": "+", "times": r"\times ", "over": "/", "divided by": "/", "out of": "/", "to the power of": "^"}

SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "⋅": r"\cdot "}
    | {"÷": "/", "\N{FRACTION SLASH}": "/", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm "}
    | {"≈": r"\approx ", "\N{UNION}": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "、": ", ", "。": ". ", "¢": " cents"}
    | {"\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{ARABIC THOUSANDS SEPARATOR}": ",", "\N{ARABIC PERCENT SIGN}": "%"}
    | dict.fromkeys("€£¥₹₽₩\N{ZERO WIDTH SPACE}", "")
)
RADICAND = rf"\s*(\d+(?:\.\d+)?|\((?:[^()]|\([^()]*\))*\)|{BRACES}|\\pi|[a-zA-Z])"


def _plain(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _digits(match: re.Match[str]) -> str:
    return re.sub(r"\D", "", match[0])


def _greek(name: str) -> str:
    return "\\" + name.replace("lamda", "lambda")  # Unicode's spelling


def _times_power_of_ten(number: str, exponent: int) -> str:
    """Write a number times a power of ten as plain digits, because the parser would multiply inexact floats."""
    return format(Decimal(f"{number}e{exponent}"), "f")


def _scaled(match: re.Match[str]) -> str:
    exponent = next(power for words, power in SCALES.items() if re.fullmatch(words, match[2], re.IGNORECASE))
    return _times_power_of_ten(match[1], exponent)


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    return rf"\frac{{{int(whole + fixed + period) - int(whole + fixed or 0)}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


Spellings = list[tuple[str, str | Callable[[re.Match[str]], str]]]

# Before Unicode's own normalization, which would make 32 of 3².
RAISED_AND_LOWERED: Spellings = [
    ("[⁺⁻⁰¹²³⁴-⁹ⁿ]+", lambda match: f"^{{{_plain(match)}}}"),
    ("[₀-₉]+", lambda match: f"_{{{_plain(match)}}}"),
    ("[¼-¾⅐-⅞]", lambda match: r"\frac{%s}{%s}" % tuple(re.findall(r"\d+", _plain(match)))),  # noqa: UP031
    ("[º˚]", "°"),
    ("\N{FULLWIDTH COMMA}", ", "),
]
SPELLINGS: Spellings = [
    (r"(?![0-9])\d", lambda match: str(int(match[0]))),
    (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes
    # Markup
    (r"<\|begin_of_box\|>(.*?)<\|end_of_box\|>", r"\\boxed{\1}"),
    (r"\\(?:boxed|fbox|framebox)\s*(?=\{)", r"\\boxed"),
    (r"\\boxed\s+([^\s$]*[^\s$.,])", r"\\boxed{\1}"),
    (r"(?<![\w)}])\*\*([^*\n]+)\*\*|`+([^`\n]+)`+", r"\1\2"),  # bold, but not 2**3
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])|\\!", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~", " "),
    (r"(?<=[\d}]) *\\(?:text|mathrm)\{ ?[ACFHMT] ?\}", " units"),  # bare, these letters are variables
    (r"(?<=\d) *\\Omega\b", " ohms"),
    (rf"\\(?:textbf|mathbf|boldsymbol|underline)\s*({BRACES})", lambda match: match[1][1:-1]),
    (rf"\\(?:text(?:rm|it|normal)?|mathrm|mbox)\s*({BRACES})", lambda match: f" {match[1][1:-1].strip()} "),
    (r"[ \t]+", " "),
    (r"\\mu ?(?=[mgs]\b)", "μ"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (rf"\\frac\{{ ({UNIT}) ?\}}\{{ ({UNIT}) ?\}}", r" \1/\2"),
    (r"\\\$|\b(?:Rs\.?|USD|EUR) ?(?=\d)", ""),
    (r" ?(?:\{ ?\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (r"(?i)(?<=\d) ?([ap])\.?m\b\.?", lambda match: f" {match[1].upper()}M"),
    (r"(?i) ?(?:\\%|\b(?:per ?cent|prozent|por ciento|pour cent)\b)", "%"),
    # Numbers
    (r"(?<![\d.,^_])[1-9]\d{0,2}(?:(?: |'|\{,\})\d{3})+(?![\d/])", _digits),
    (r"(?<![\d.,])[1-9]\d{0,2}(?:(?:\.\d{3}){2,}(?![\d.]\d)|\.\d{3}(?=,\d))", _digits),
    (r"(?<=\d)\{,\}(?=\d)|(?<=(?<![\d,(\[{])0),(?=\d{3}(?![\d,]))", "."),
    (r"(?<![\d.,(\[])[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?!,?\d)", _digits),
    (r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar|dot) ?\{(\d+)\}", _repeating),
    (r"(?<![\d./^_])(\d+) (?:and )?(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d) and a half\b", r"\\frac{1}{2}"),
    (rf"(?i)(?<![\d,])(\d+(?:\.\d+)?) ?({'|'.join(SCALES)})(?![a-z])", _scaled),
    (r"(?i)\b(?:negative|minus|moins|menos|минус) (?=\$?\d)|负(?=\d)", "-"),
    # Operations
    (r"\+/-", r"\\pm "),
    (rf"(?<=\d) ({'|'.join(OPERATIONS)}) (?=\d)", lambda match: OPERATIONS[match[1]]),
    (r"(\b[a-z] ?= ?-?[\d.]+) (?=[a-z] ?=)", r"\1, "),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    (r"(?:\^|(?<=[\w)])\*\*) ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<=\d) ?x ?(?=10\^)", r"\\times "),
    (r"(?<![\\a-zA-Z])pi\b|(?<![ά-ώ])π(?![ά-ώ])", r"\\pi "),
    (r"(?<![ά-ώ])[αβγδθλφω](?![ά-ώ])", lambda match: unicodedata.name(match[0]).split()[-1].lower() + " "),
    (r"(?<![\\a-zA-Z])(alpha|beta|gamma|delta|theta|lamb?da|phi|omega)\b", lambda match: _greek(match[1])),
    (rf"(?:√|(?<![\\a-z])sqrt|(?:the )?square root of|根号){RADICAND}", r"\\sqrt{\1}"),
    (rf"(?:∛|(?:the )?cube root of){RADICAND}", r"\\sqrt[3]{\1}"),
]


def normalize(text: str) -> str:
    """Rewrite a text, prose included, so that each piece of mathematics has one spelling."""
    text = unicodedata.normalize("NFKC", _respell(text, RAISED_AND_LOWERED))
    return _respell(text.translate(SIGNS), SPELLINGS).strip()


def _respell(text: str, spellings: Spellings) -> str:
    for pattern, replacement in spellings:
        text = re.sub(pattern, replacement, text)
    return text


def as_latex(formula: str, is_typeset: bool) -> str:
    """Rewrite a normalized formula for the parser. `is_typeset` says that it stood in a box or between delimiters."""

    def scientific(match: re.Match[str]) -> str:
        could_be_euler = re.fullmatch(r"(?:[2-9]|\d\d+)e[-+][1-9]", match[0])
        if could_be_euler and (is_typeset or match[0] != formula.lstrip("-")):
            return match[0].replace("e", " e ")
        return _times_power_of_ten(match[1], int(match[2]))

    formula = re.sub(r"(?<![\d.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})\b", scientific, formula)
    formula = re.sub(
        r"(?<![\d./^])(\d+\.\d+) ?(?:\\times|\\cdot|\*) ?10\^\{ ?([-+]?\d{1,3}) ?\}",
        lambda match: _times_power_of_ten(match[1], int(match[2])),
        formula,
    )
    if ", " not in formula:  # (100,200) is a pair
        formula = formula.replace(",", ", ")
    formula = re.sub(r"(?<![\w.^_])(\d+) ?(?=\( ?[\d-])", r"\1\\cdot ", formula)  # the parser makes 5 of 2(3)
    return formula.replace("%", r"\%").replace("°", r"^\circ")


def split_unit(part: str) -> tuple[str, str]:
    """Split a part into its value and the usual name of its unit or number base, which is "" if none is known."""
    if base := re.fullmatch(r"([\d.]+) ?_\{? ?(\d+) ?\}?", part):
        return base[1], f"base {base[2]}"
    match = WITH_UNIT.fullmatch(part)
    if not match:
        return part, ""
    value, space, unit = match[1], match[2], match[3] or match[4]
    variables = re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", value.rpartition("=")[2])
    is_variable = re.match(r"[a-zA-Z](?![^\W\d]|/)", unit) and (variables or not space)  # as in 2m
    is_argument = unit == "°" and re.search(r"sin|cos|tan|cot|sec|csc", value)
    if is_variable or is_argument or NO_UNIT.search(unit):
        return part, ""
    for known in UNITS:
        if named := re.fullmatch(rf"(?:{known})\.?({POWER})", unit):
            return value, known + re.sub(r"[ {}]", "", named[1])
    return value, ""


def has_words(text: str) -> bool:
    """Whether there is prose outside braces and environments."""
    return bool(re.search(WORD, re.sub(rf"\\begin.*\\end|{BRACES}", "{}", text, flags=re.DOTALL)))
