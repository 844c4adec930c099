"""The lines of a text file, whatever its encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.errors import InputError

logger = logging.getLogger(__name__)

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text has an accent here and there; in other scripts whole words are outside ASCII.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|(?:[\x81-\x9f][\x40-\x7e\x80-\xff]){3}")
_FIX = "Save the file as UTF-8, or set data.encoding."

# Python decodes a buffer at a time, so its own error cannot name the line. Bad bytes are marked instead.
_BAD = "\udcff"
codecs.register_error("tandem.mark", lambda error: (_BAD, error.end))


def read_lines(path: Path, name: str, encoding: str | None) -> Iterator[str]:
    """Each line without a byte-order mark, and ending in a line feed where it had any line end."""
    try:
        encoding = encoding or _detect(path, name)
        with _open(path) as binary, io.TextIOWrapper(binary, encoding, errors="tandem.mark") as file:
            for number, line in enumerate(file, 1):
                if _BAD in line:
                    raise InputError(f"{name}, line {number}: this is not valid {encoding} text. {_FIX}")
                yield line.removeprefix("\ufeff")  # files joined with `cat` have one mark each
    except LookupError:
        raise InputError(f"data.encoding: {encoding!r} is unknown. Use a name such as 'utf-8' or 'cp1252'.") from None
    except UnicodeError as error:
        raise InputError(f"{name}, line 1: this is not {encoding} text ({error}). {_FIX}") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged: {error}. Copy or download it again.") from None


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _detect(path: Path, name: str) -> str:
    with _open(path) as file:
        start = file.read(256)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if start.startswith(mark):
                return encoding
        if start.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise InputError(f"{name} is a binary file, not text. Correct its extension, or save it as CSV.")
        if start.count(0) > len(start) // 8:
            return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        file.seek(0)
        legacy = False
        while chunk := file.read(2**20) + file.readline():
            if not chunk.isascii():
                # If such a file is not UTF-8 after all, the reader stops at the line that shows it.
                if not chunk.decode(errors="ignore").isascii() or _NOT_WESTERN.search(chunk):
                    return "utf-8"
                legacy = True
    if legacy:
        logger.warning("%s is not UTF-8, so it is read as Windows-1252. If that is wrong, set data.encoding.", name)
    return "cp1252" if legacy else "utf-8"
