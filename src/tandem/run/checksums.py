"""CRC-32s of files, by which a damaged one is found later."""

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Checksums = dict[str, int]  # by the file's path within some folder


def checksums(root: Path, names: Iterable[str] = (".",)) -> Checksums:
    """Compute the checksums of these files and folders within `root`. Missing ones are left out."""
    found = (path for name in names for path in (root / name, *(root / name).rglob("*")))
    files = sorted(path for path in found if path.is_file())
    with ThreadPoolExecutor(8) as pool:
        return {str(path.relative_to(root)): crc for path, crc in zip(files, pool.map(_crc32, files), strict=True)}


def first_fault(root: Path, expected: Checksums) -> str | None:
    """Name a file that is not as its checksum says, and what is wrong with it. Other files are not looked at."""
    try:
        found = checksums(root, expected)
    except OSError as error:
        return str(error)
    wrong = next((name for name, checksum in expected.items() if found.get(name) != checksum), None)
    return wrong and f"{wrong} {'has changed' if wrong in found else 'is missing'}"


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
