"""Turns the bytes of a user's config or data file into text."""

import json
import logging
import re

from tandem.errors import InputError

logger = logging.getLogger(__name__)

# Western text has an accent or a symbol here and there. Other scripts fill whole words, with one or two bytes a letter.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}|(?:[\x81-\x9f][\x40-\x7e\x80-\xff]){3}")


def decode_text(raw: bytes, name: str, encoding: str | None = None, fix: str = "Save the file as UTF-8.") -> str:
    """The text of a file, with Unix line ends and no byte-order mark. `encoding` is for one that is not Unicode."""
    unicode = json.detect_encoding(raw)  # UTF-8, UTF-16 or UTF-32
    try:
        # Some encodings, such as ISO-2022-JP, use only the bytes of ASCII, and so pass for UTF-8.
        text = raw.decode(encoding if encoding and unicode == "utf-8" and raw.isascii() else unicode)
    except (UnicodeError, LookupError) as error:
        number = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        try:
            text = raw.decode(encoding or _legacy_encoding(raw, f"{name}, line {number}"))
        except (UnicodeError, LookupError):
            raise InputError(f"{name}, line {number}: this is not valid {encoding or 'utf-8'} text. {fix}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _legacy_encoding(raw: bytes, where: str) -> str:
    """Windows-1252, which spreadsheets write, if the text is Western. Other code pages cannot be told apart."""
    is_partly_utf8 = not raw.decode(errors="ignore").isascii()
    if is_partly_utf8 or _OTHER_SCRIPT.search(raw):
        raise UnicodeError
    logger.warning("%s is not UTF-8, so the file is read as Windows-1252.", where)
    return "cp1252"
