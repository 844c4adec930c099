"""Prints prompts and completions safely: any markup or escape codes in them are shown, and take no effect."""

import json
import logging

from rich.console import Console
from rich.text import Text

from tandem.errors import printable
from tandem.types import Episode, Message, Prompt


def _escape(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = None
    if record.exc_info:
        record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return True


class _Escaping(logging.Handler):
    """Escapes each of Tandem's log records, before the handlers of the user's program get it."""

    def emit(self, record: logging.LogRecord) -> None:
        _escape(record)
        # Python prints a warning by itself only if it finds no handler, and now it finds this one.
        is_only_handler = logging.getLogger("tandem").handlers == [self] and not logging.root.handlers
        if is_only_handler and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


logging.getLogger("tandem").handlers.insert(0, _Escaping())
if logging.lastResort:  # where other libraries' warnings go, such as those of asyncio and of the MCP client
    logging.lastResort.addFilter(_escape)


def console() -> Console:
    """Make a console that interprets no markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def excerpt(text: str, length: int = 160) -> str:
    """Shorten text to one printable line."""
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= length else f"{line[: length - 3]}..."


def transcript(sample: Episode) -> Text:
    """Show an episode's tokens as text. Those that are trained are between marks, and in bold on a terminal."""
    text = Text()
    for number, spans in enumerate(sample.spans or []):
        text.append("\n[fork: the history was rewritten]\n" if number else "", "dim")
        for span, is_sampled in spans:
            text.append(*((f"⟦{printable(span)}⟧", "bold") if is_sampled else (printable(span), "dim")))
    for outcome, reason in {"failed": sample.failure, "skipped": sample.skipped}.items():
        text.append(f"\n[{outcome}: {printable(reason)}]" if reason else "")
    return text


def labelled(label: str, text: str) -> Text:
    """Put a bold label before some text."""
    return Text.assemble((label, "bold"), text)


def question(prompt: Prompt) -> str:
    """The text of a prompt, or of its last message."""
    return prompt.content if isinstance(prompt.content, str) else message_text(prompt.content[-1])


def message_text(message: Message) -> str:
    """Render a message for a reader: its text, a mark such as [image] for any other part, and its tool calls."""
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") or f"[{part.get('type')}]" if isinstance(part, dict) else part for part in parts]
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
    return "\n".join(map(str, filter(None, [*texts, *calls])))


def number(value: float | None, style: str = ".3f") -> str:
    """Format a number that may be None."""
    return "none" if value is None else format(value, style)
