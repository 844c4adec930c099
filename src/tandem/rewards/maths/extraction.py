"""Finds the final answer in a normalized text. Only one place counts, so that naming many numbers gains nothing."""

import re
from itertools import pairwise

from tandem.rewards.maths.notation import BRACES, CHANGES_VALUE, FUNCTION, POWER, SHORT_UNIT

# Unlike two prices, delimiters have space inside both or neither.
DELIMITED = (
    r"\$\$[^$]+\$\$|\$(?:[^$\s](?:[^$\n]*[^$\s])?| [^$\n]+ )\$(?!\d)"
    r"|\\\((?:[^\\]|\\[^()])++\\\)|\\\[(?:[^\\]|\\[^\[\]])++\\\]"
)
MOST_ANNOUNCEMENTS = 5  # tried, from the end; a model that loops may write thousands
DELIMITER = re.compile(r"\$|(?<!\\)\\[()\[\]]")
OR = r"(?:\b(?:or|oder|ou|или)\b|或者?|または)"
AND = r"(?:\b(?:and|und|et|и)\b|和)"
ANSWER = (
    r"\b(?:answers?|correct (?:option|choice)|antwort|antwoord|réponse|respuesta|resposta|risposta|ответ)\b"
    r"|答案|答え|答|정답"
)
IS = r":|=|\b(?:is|are|be|ist|lautet|est|es|é|è)\b|是|为|は|은"
ANNOUNCEMENT = re.compile(rf"(?:{ANSWER})(?:(?: [^\W\d]+){{0,6}}?)[ *]*(?:{IS})[\s:*]*|^A: *", re.I | re.M)
CORRECTION = re.compile(r"(?:final|correct) answer", re.IGNORECASE)
DENIAL = re.compile(r"(?:\bnot|n't|\bnicht|\bpas|\bн\u0435|不是|\bthan)(?: be| equal| to)* ?\Z", re.IGNORECASE)

_LETTER = r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-ZÀ-ɏ'])"
_ATOM = (
    rf"{DELIMITED}|\\begin(?s:.+?)\\end\{{\w+\}}|\\[a-zA-Z]+ ?|\\[{{}}]|{BRACES}|{FUNCTION} ?|{_LETTER}"
    rf"|\$?(?:\d+(?:[.,:]\d+)*|(?<![\w.])\.\d+)(?:[eE][-+]?\d+|[a-zA-Z]+)?|[()\[\]|%°]|(?<=[\w)}}])[_^]"
)
_TERM = rf"-?(?:{_ATOM}| (?=\\[a-zA-Z]))++(?: (?!in\b){SHORT_UNIT}{POWER}(?:/{SHORT_UNIT}{POWER})?)?"
_OPERATOR = r" ?(?:[-+*/=]|[<>]=?|(?<=\d )x(?= \d)) ?"
_LIST = rf"(?:[,;] ?|(?:,| [^\W\d]+)? ?{OR}(?: maybe| perhaps| possibly)? ?|,? ?{AND} ?)(?=[-\d$\\(]|[a-z] ?=)"
FORMULA = re.compile(
    rf"(?<![a-zA-Z^_])(?<![_^]\{{)(?<!\d)(?:- |[<>]=? ?(?=\d))?{_TERM}(?:(?:{_OPERATOR}|{_LIST}){_TERM})*+"
)


def marked_answer(text: str) -> str | None:
    """Return what the last box holds or the last `####` marks. None if there is neither, or the text corrects it."""
    _, mark, rest = text.rpartition("####")
    line, _, later = rest.strip().partition("\n")
    is_heading = later and re.search(r"[^\W\d]{3}.*\d|\d[.:] \w|^\D*$", line)
    if mark and line and "\\boxed" not in rest and not is_heading:
        return line
    boxes = [box for box in re.finditer(rf"\\boxed({BRACES})?", text) if box[1] is None or box[1].strip("{ }")]
    if not boxes:
        return None
    if boxes[-1][1] is None:  # cut off
        return ""
    afterwards = text[boxes[-1].end() :]
    if (correction := CORRECTION.search(afterwards)) and announced_formula(afterwards[correction.start() :]):
        return None
    is_negated = re.search(r"(?:\A|[\s$(=])-\Z", text[: boxes[-1].start()])
    parts = [f"{{-({boxes[-1][1][1:-1]})}}" if is_negated else boxes[-1][1]]
    for box, following in reversed(list(pairwise(boxes))):
        if box[1] is None or not _joins(text[box.end() : following.start()]):
            break
        parts.insert(0, box[1])
    return ", ".join(f"${part[1:-1].strip()}$" for part in dict.fromkeys(parts)).replace("\\boxed", "")


def _joins(gap: str) -> bool:
    """Whether the text between two boxes makes them parts of one answer, or guesses side by side."""
    has_words = re.search(r"(?<![\\a-zA-Z])[^\W\d]{2}", gap)
    return len(gap) < 70 and (not has_words or bool(re.search(rf"{OR}|^[^.!?]*{AND}[^.!?]*$", gap, re.IGNORECASE)))


def announced(text: str) -> str | None:
    """Return what follows the last "the answer is", or the like in another language."""
    announcements = list(ANNOUNCEMENT.finditer(text))
    return text[announcements[-1].end() :] if announcements else None


def announced_formula(text: str) -> str | None:
    """Return the last formula that directly follows words such as "the answer is"."""
    for announcement in reversed(list(ANNOUNCEMENT.finditer(text))[-MOST_ANNOUNCEMENTS:]):
        rest = text[announcement.end() :]
        rest = re.sub(r"\A(?:(?:about|approximately|exactly|therefore|thus|indeed|equal to),? )+", "", rest)
        found = formulas(rest.partition("\n\n")[0])
        if found and found[0].start() == 0:
            if re.match(r"(?: to)? \d", rest[found[0].end() :]):  # as in "17 to 18" or "2 hours 30 minutes"
                return rest
            continues = re.match(r"[^.,\n]*= ?", rest[found[0].end() :])  # as in "5 apples + 3 pears = 8"
            end = found[0].end() + continues.end() if continues else 0
            return _tidy(next((one for one in found if one.end() > end), found[0]))
    return None


def final_formula(prose: str) -> str:
    """Return the formula that prose announces as its answer, or else its last one. Empty if it has none."""
    if "\n" in prose:
        prose = re.sub(r"(?m)^ ?[-*] ", "", prose)  # bullets
    if formula := announced_formula(prose):
        return formula
    last_line = announced(prose)
    if last_line and "\n" not in last_line and "=" not in last_line and (found := formulas(last_line)):
        return _tidy(found[0])
    found = formulas(prose)
    return _tidy(found[-1]) if found else ""


def only_formula(prose: str, is_gold: bool) -> str:
    """Return a phrase's only formula, or "". In a gold answer "is" must precede it: "multiples of 3" is not 3."""
    found = formulas(prose)
    if len(found) != 1 or (is_gold and not re.search(rf"(?:{IS}) ?\Z", prose[: found[0].start()])):
        return ""
    return "" if re.match(rf" ?{OR}", prose[found[0].end() :]) else _tidy(found[0])


def formulas(prose: str) -> list[re.Match[str]]:
    """Find each stretch of mathematics in prose, except for lone letters and what follows a "not"."""
    return [
        match
        for match in FORMULA.finditer(prose)
        if re.search(r"\d|\\[a-zA-Z]|[a-z] ?[-+^=] ?[a-z]\b", match[0])
        and not DENIAL.search(prose, max(0, match.start() - 20), match.start())
        and not re.match(rf" {CHANGES_VALUE}", prose[match.end() : match.end() + 20])
    ]


def _tidy(match: re.Match[str]) -> str:
    formula = match[0].strip()
    working, _, result = formula.rpartition("=")
    if re.search(rf"\d {SHORT_UNIT}", working) and not re.search(rf", |{OR}|{AND}", working):
        formula = result.strip()  # "5 hours + 3 hours = 8 hours"
    if re.fullmatch(r"[\d.]+, \$?[\d.]+", formula) and re.match(r" [^\W\d]", match.string[match.end() :]):
        return formula.partition(" ")[2]  # "On day 3, 18 were left"
    formula = re.sub(r"(?<=\d) x (?=\d)", r"\\times ", formula)
    formula = re.sub(r"(?<=\d)([mg])\Z", r" \1", formula)  # in prose, 5m is a length
    formula = re.sub(rf"(?: [^\W\d]{{3,}})?,? ?{OR}(?: maybe| perhaps| possibly)?", " or ", formula)
    opened = len(re.findall(r"[(\[]", formula)) - len(re.findall(r"[)\]]", formula))
    return formula.removeprefix("(") if opened > 0 else formula.removesuffix(")") if opened < 0 else formula


def bare(span: str) -> str:
    """Strip a span of its delimiters and its closing punctuation."""
    return re.sub(r"\A\\approx |(?<!\.)[;, ]*\.?(?<!\.\.)\Z", "", DELIMITER.sub("", span).strip()).strip()


def split_parts(formula: str) -> list[str]:
    """Split an answer such as "x = 1 and y = 2" or "(a) 3 (b) 4" into its parts."""
    separator = rf"(?:(?:[;\n]|,(?!\d)|{OR}|{AND}|(?<!\S)\((?:[a-d]|i+)\)(?= )) ?)+"
    parts, depth, start = [], 0, 0
    for match in re.finditer(rf"({separator})|([(\[{{]|\\begin)|[)\]}}]|\\end", formula):
        if not match[1]:
            depth += 1 if match[2] else -1
        elif depth == 0:
            parts.append(formula[start : match.start()])
            start = match.end()
    return [part.strip() for part in (*parts, formula[start:]) if part.strip()]


def choice(span: str) -> tuple[str, str] | None:
    """Split a span such as "(B) 12" into its letter and the rest of its line. None unless it names one letter."""
    line, _, later = span.strip().partition("\n")
    line = bare(line)
    bracketed = r"[(\[] ?([A-Ja-j]) ?[)\]](?![-+*/^(]| [-+*/=] )"
    followed = r"([A-J])(?:[).:,]| - |(?= [(\d]| because| since| is (?:correct|right|the)))"
    match = re.match(rf"(?i:(?:option|choice|letter) )?(?:{bracketed}|([A-Ja-j])\Z|{followed})", line)
    if not match or re.match(r"\s*\(?[A-J][).:] ", later):
        return None
    rest = line[match.end() :].strip()
    another = rf"^(?:{OR}|{AND}|[,/ ])*\(?[A-J]\b(?! [a-z]{{2}})|{OR} (?:\w+ )?\(?[A-J]\b|^[^.]*(?<!\w)\(?[A-J]\)"
    return None if re.search(another, rest) else ((match[1] or match[2] or match[3]).upper(), rest)


def closing_choice(prose: str) -> str:
    """If the last sentence of prose names one capital letter, return it from that letter on. Otherwise return ""."""
    sentence = re.split(r"(?<!\b[A-J])[.!?] |\n(?!\(?[A-J][).:] )", bare(prose))[-1]
    letters = list(re.finditer(r"\(?(?<![a-zA-Z\d])[A-J](?![a-zA-Z\d'])(?<!I(?= ))", sentence))
    is_one = len(letters) == 1 and not DENIAL.search(sentence[: letters[0].start()])
    return sentence[letters[0].start() :] if is_one and not re.search(r"wrong|incorrect|\bnot\b", sentence) else ""
