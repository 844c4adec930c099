"""Finds the encoding of a text file that a user brings: a config or data."""

import codecs
import io
import logging
import re
from typing import IO

from charset_normalizer import from_bytes

logger = logging.getLogger(__name__)

_CHUNK = 2**20
# What Windows and spreadsheets write. Allowed every code page, the detector reads "Café" as Baltic text.
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WESTERN = ["cp1252"]
# Western text has an accent here and there; in other scripts whole words are outside ASCII.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|(?:[\x81-\x9f][\x40-\x7e\x80-\xff]){3}")


def find_encoding(file: IO[bytes], name: str, override: str | None = None) -> str:
    """The encoding to read `file` in: UTF-8 if it is valid as such, else `override`, else what is detected.

    Raises UnicodeError, which names the line, if no encoding is certain enough.
    """
    head = file.read(_CHUNK)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head[:256].count(0) > len(head[:256]) // 8:
        return override or _detect(head, _WIDE, f"{name}, line 1")

    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    has_utf8 = False
    while not has_utf8 and (chunk := file.read(_CHUNK)):
        has_utf8 = not decoder.decode(chunk).isascii()
    invalid = _first_invalid_line(file)
    if invalid is None:
        return "utf-8" if has_utf8 else override or "utf-8"  # some encodings use only the bytes of ASCII
    number, sample = invalid
    place = f"{name}, line {number}"
    if override and not codecs.lookup(override).name.startswith("utf-8"):
        return override
    if override or has_utf8 or _NOT_WESTERN.search(sample):  # a guess would garble these
        raise UnicodeError(f"{place}: this is not valid utf-8 text")
    encoding = _detect(sample, _WESTERN, place)
    line = sample.splitlines()[0].decode(encoding)
    logger.warning("%s is not UTF-8, so the file is read as Windows-1252: %.120r.", place, line)
    return encoding


def decode_text(raw: bytes, name: str) -> str:
    """The text of a whole file, with Unix line ends and no byte-order mark. Raises as `find_encoding` does."""
    encoding = find_encoding(io.BytesIO(raw), name)
    return io.TextIOWrapper(io.BytesIO(raw), encoding).read().removeprefix("\ufeff")


def _detect(sample: bytes, candidates: list[str], place: str) -> str:
    best = from_bytes(sample, cp_isolation=candidates, threshold=9).best()  # formulas would fail the usual threshold
    if best is None:
        raise UnicodeError(f"{place}: this is not valid utf-8 text")
    return best.encoding


def _first_invalid_line(file: IO[bytes]) -> tuple[int, bytes] | None:
    """The number of the first line that is not UTF-8, and a sample of the file from there on."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")()
    number = 1
    try:
        while chunk := file.read(_CHUNK):
            decoder.decode(chunk)
            number += chunk.count(b"\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        start = error.object.rfind(b"\n", 0, error.start) + 1
        return number + error.object.count(b"\n", 0, start), error.object[start:] + file.read(_CHUNK)
    return None
