"""Prints text as text. Prompts and completions may hold markup or escape codes, and neither may take effect."""

import re

from rich.console import Console
from rich.text import Text

from tandem.types import Episode, Prompt

# Also the marks that break a line or reverse the rest of it.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Write out control characters as escapes, so that the terminal does not act on them."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def console() -> Console:
    """Make a console that interprets no markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def excerpt(text: str, length: int = 160) -> str:
    """Shorten text to one printable line."""
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= length else f"{line[: length - 3]}..."


def transcript(sample: Episode) -> Text:
    """An episode's tokens as text, with those that are trained between marks, and in bold where that shows."""
    text = Text()
    for number, spans in enumerate(sample.spans or []):
        text.append("\n[fork: the history was rewritten]\n" if number else "", "dim")
        for span, is_sampled in spans:
            text.append(*((f"⟦{printable(span)}⟧", "bold") if is_sampled else (printable(span), "dim")))
    if sample.failure:
        text.append(f"\n[failed: {printable(sample.failure)}]")
    return text


def labelled(label: str, text: str) -> Text:
    """Put a bold label before some text."""
    return Text.assemble((label, "bold"), text)


def question(prompt: Prompt) -> str:
    """The text of a prompt, or of its last message."""
    return prompt.content if isinstance(prompt.content, str) else str(prompt.content[-1].get("content"))


def number(value: float | None, style: str = ".3f") -> str:
    """Format a number that may be None."""
    return "none" if value is None else format(value, style)
