"""The page allocator, which is also the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict

SPARE_PAGE = 0  # never handed out: it pads page tables and stands in for expired pages


def page_hash(previous: bytes, tokens: list[int]) -> bytes:
    """Chained, so that it names the whole prefix. Cryptographic, so that no prompt can pose as another."""
    return hashlib.blake2b(previous + array("I", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page is held by sequences, or idle (unheld but still cached), or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * (size + 1)
        self._blank = list(range(size, SPARE_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full, computed page to other sequences. If its twin got there first, the twin stays."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start, which more prompts share
            self.holders[page] -= 1
            if self.holders[page] == 0:
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
