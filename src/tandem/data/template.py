"""`data.prompt_template`: `{column}` as in `str.format`, but LaTeX and JSON need no escaping."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tandem.errors import InputError

_TOKEN = re.compile(
    r"""
    (?P<latex> (?: \\[A-Za-z]{2,} | \^ ) (?: \{ [^{}]* \} )+ )  # \boxed{answer} must never give the answer away
    | \{ (?P<column> [^\W\d] (?: [\w .\-\[\]] | [:!]\S )* ) \}  # {x:.2f} too, to be reported rather than sent as it is
    | \{\{ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_LOST_BACKSLASH = re.compile(r"[\a\b\f\v\t\r\x1b][a-z]+\Z")  # in double quotes, "\boxed" is a backspace and "oxed"


class Template:
    """A prompt template, split into its literal text and the columns between."""

    def __init__(self, text: str) -> None:
        self.columns: list[str] = []
        self._literals = [""]  # one before each column, and one after the last
        opened: list[str] = []  # "}}" is an escape only where it closes "{{"; in JSON it closes two objects
        position = 0
        while match := _TOKEN.match(text, position):
            token = match[0]
            position = match.end()
            if match["column"]:
                if lost := _LOST_BACKSLASH.search(self._literals[-1]):
                    raise InputError(
                        f"data.prompt_template: {lost[0] + token!r} is a LaTeX command that has lost its backslash, "
                        f"so the column {match['column']!r} would be put into the prompt. Put the text in single "
                        "quotes (in Python, a raw string), or double each backslash."
                    )
                self.columns.append(match["column"])
                self._literals.append("")
                continue
            if token in ("{", "{{"):
                opened.append(token)
                token = "{"
            elif token == "}" and opened and opened.pop() == "{{" and text.startswith("}", position):
                position += 1
            self._literals[-1] += token
        if not self.columns:
            raise InputError(
                f"data.prompt_template names no column, so every prompt would be {self._literals[0]!r}. "
                "Put a column's name in single braces, as in 'Solve: {question}'."
            )

    def fill(self, values: Sequence[Any]) -> str:
        """The text with one value for each of `columns`."""
        text = self._literals[0]
        for value, literal in zip(values, self._literals[1:], strict=True):
            nested = isinstance(value, (list, dict))
            text += (json.dumps(value, ensure_ascii=False, default=_plain) if nested else str(value)) + literal
        return text


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)
