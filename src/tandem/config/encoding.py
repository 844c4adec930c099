"""Turns the bytes of a user's config or data file into text."""

import json
import logging

from charset_normalizer import from_bytes

from tandem.errors import InputError

logger = logging.getLogger(__name__)


def decode_text(raw: bytes, name: str, encoding: str | None = None, fix: str = "Save the file as UTF-8.") -> str:
    """The text of a file, with Unix line ends and no byte-order mark. `encoding` is for one that is not Unicode."""
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, UTF-16 or UTF-32
    except UnicodeDecodeError as error:
        number = raw.count(b"\n", 0, error.start) + 1
        try:
            text = raw.decode(encoding or _legacy_encoding(raw, f"{name}, line {number}"))
        except (UnicodeError, LookupError):
            raise InputError(f"{name}, line {number}: this is not valid {encoding or 'utf-8'} text. {fix}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _legacy_encoding(raw: bytes, where: str) -> str:
    """Windows-1252, which spreadsheets write, if the text reads well in it. Other code pages cannot be told apart."""
    is_partly_utf8 = not raw.decode(errors="ignore").isascii()
    if is_partly_utf8 or not from_bytes(raw, cp_isolation=["cp1252"]):
        raise UnicodeError
    logger.warning("%s is not UTF-8, so the file is read as Windows-1252.", where)
    return "cp1252"
