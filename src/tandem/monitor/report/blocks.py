"""The page's data, in compressed blocks that the browser inflates when it needs them.

A block is named after what it was made from. So the earlier page is the cache for the next one, and only what the run
has added since is parsed and compressed.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Raise the format when what a block holds changes, so that earlier pages are not reused.
START = '<script type="text/plain" id="blocks" data-format="3">\n'
END = "</script>\n"


class Blocks:
    """Collects the blocks of one page, reusing those of the page that it replaces."""

    def __init__(self, earlier_page: Path) -> None:
        self.earlier = _blocks_of(earlier_page)
        self.used = dict[str, str]()

    def add(self, source: bytes, make: Callable[[], Any]) -> str:
        """Add the block that holds `make()`, which must depend on nothing but `source`. Returns its name."""
        name = hashlib.sha256(source).hexdigest()[:16]
        self.used[name] = self.earlier.get(name) or _pack(make())
        return name

    def size(self, name: str) -> int:
        """The bytes that a block takes in the page."""
        return len(self.used[name])

    def element(self) -> str:
        """The HTML element that holds all the blocks."""
        return "".join([START, *(f"{name} {block}\n" for name, block in self.used.items()), END])


def _pack(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(errors="backslashreplace"))).decode()


def _blocks_of(page: Path) -> dict[str, str]:
    blocks: dict[str, str] = {}
    try:
        with page.open(encoding="utf-8") as lines:
            if START in lines:  # which reads up to it
                for line in lines:
                    if line == END:
                        return blocks
                    name, block = line.split()
                    blocks[name] = block
    except (OSError, ValueError):
        pass
    return {}
