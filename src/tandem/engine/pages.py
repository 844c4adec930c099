"""Hands out the pages of the KV cache, and finds those that already hold the start of a sequence."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field

from tandem.kernels import PAGE_SIZE
from tandem.model.packing import pages_for
from tandem.types import Tokens


@dataclass(eq=False)
class Page:
    """Room for the keys and values of `PAGE_SIZE` positions of a sequence, or for one recurrent state."""

    number: int
    users: int = 0
    prefixes: list[bytes] = field(default_factory=list)  # digests of the sequences that end in this page


class PagePool:
    """All the pages of one cache. A page without users keeps its contents until another sequence needs the room."""

    def __init__(self, size: int = 0) -> None:
        self.size = size  # it may be raised at any time
        self.touched = 0  # pages from this number on have never been used
        self._unused = OrderedDict[Page, None]()  # the first is the next to be overwritten
        self._by_prefix: dict[bytes, Page] = {}

    @property
    def available(self) -> int:
        """How many times `take` can be called."""
        return self.size - self.touched + len(self._unused)

    def __contains__(self, prefix: bytes) -> bool:
        return prefix in self._by_prefix

    def take(self) -> Page:
        """An empty page, with one user. Cached contents are overwritten only when there is no other room."""
        oldest = next(iter(self._unused), None)
        if oldest is None or (oldest.prefixes and self.touched < self.size):
            self.touched += 1
            return Page(self.touched - 1, users=1)
        del self._unused[oldest]
        for prefix in oldest.prefixes:
            if self._by_prefix.get(prefix) is oldest:
                del self._by_prefix[prefix]
        return Page(oldest.number, users=1)

    def share(self, prefix: bytes) -> Page | None:
        """The page in which this prefix ends, with one more user; None if it is not cached."""
        page = self._by_prefix.get(prefix)
        if page is not None:
            page.users += 1
            self._unused.pop(page, None)
        return page

    def release(self, page: Page) -> None:
        """Undo one `take` or `share`."""
        page.users -= 1
        if not page.users:
            self._unused[page] = None
            self._unused.move_to_end(page, last=bool(page.prefixes))

    def remember(self, prefix: bytes, page: Page) -> None:
        """Let `share` find the page by this prefix."""
        page.prefixes.append(prefix)
        self._by_prefix[prefix] = page


class PageTable:
    """The pages of one sequence, in order. Full pages may be shared; only its own last ones are written to."""

    def __init__(self, pool: PagePool, tokens: Tokens) -> None:
        self.pool = pool
        self.tokens = tokens  # they may grow
        self.pages: list[Page] = []
        self.length = 0  # tokens that are in the pages, or will be after the pass that is being laid out
        self._full_pages = b""  # the digest of their tokens

    def share_full_pages(self, limit: int) -> None:
        """Start an empty table with the cached pages that hold some of the first `limit` tokens."""
        while self.length + PAGE_SIZE <= limit:
            digest = self._digest(self.length + PAGE_SIZE)
            page = self.pool.share(digest)
            if page is None:
                return
            self.pages.append(page)
            self.length += PAGE_SIZE
            self._full_pages = digest

    def find_partial_page(self, limit: int) -> tuple[Page, int] | None:
        """Find the cached page with the most of the tokens that follow, up to `limit`. Returns it and their number.

        The caller copies those rows into the table's own page, and then releases the page that was found.
        """
        for count in range(min(limit - self.length, PAGE_SIZE - 1), 0, -1):
            if page := self.pool.share(self._digest(self.length + count)):
                self.length += count
                return page, count
        return None

    def reserve(self, tokens: int, leave: int = 0) -> bool:
        """Make room for a sequence of this length, if `leave` pages stay available after that."""
        missing = pages_for(tokens) - len(self.pages)
        if missing + leave > self.pool.available:
            return False
        self.pages += [self.pool.take() for _ in range(missing)]
        return True

    def extend_to(self, length: int) -> None:
        """Record the tokens up to this length, so that later sequences can find them. Their room must be reserved."""
        while self.length < length:
            digest = self._digest(self.length + 1)
            self.pool.remember(digest, self.pages[self.length // PAGE_SIZE])
            self.length += 1
            if self.length % PAGE_SIZE == 0:
                self._full_pages = digest

    def release(self) -> None:
        """Give all the pages back, the last first: it is of no use without those before it."""
        for page in reversed(self.pages):
            self.pool.release(page)
        self.pages = []

    def _digest(self, length: int) -> bytes:
        """Identify the tokens up to a length that ends in the page after the full ones."""
        key = self.tokens.key(self.length // PAGE_SIZE * PAGE_SIZE, length)
        return hashlib.blake2b(key, digest_size=16, salt=self._full_pages).digest()
