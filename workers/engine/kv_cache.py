"""The KV cache's bookkeeping: a pool of pages, which is also the prefix cache, and the pages of each sequence."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Literal

from workers.engine.sequence import Chunk, Sequence
from workers.engine.step import Entry

PAGE_SIZE = 16
SPARE_PAGE = 0  # never handed out: it pads page tables and stands in for expired pages

Kind = Literal["pages", "window", "states"]  # of a pool: the main one, the windowed layers', or a hybrid's snapshots


def page_hash(previous: bytes, tokens: list[int]) -> bytes:
    """Chained, so that it names the whole prefix. Cryptographic, so that no prompt can pose as another."""
    return hashlib.blake2b(previous + array("I", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """The page allocator. A page is held by sequences, or idle (unheld but still cached), or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * (size + 1)
        self.on_allocate: Callable[[int], None] | None = None  # the page's old content is about to be lost
        self._blank = list(range(size, SPARE_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # idle too, and the first to go
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle) + len(self._unlikely)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = (self._unlikely or self._idle).popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self.holders[page] = 1
        if self.on_allocate:
            self.on_allocate(page)
        return page

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._unlikely.pop(page, None)
        self.holders[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full, computed page to other sequences. If its twin got there first, the twin stays."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def forget(self, page: int) -> None:
        """Make a cached page blank, unless it is held."""
        if page in self._idle:
            del self._idle[page], self._page_of[self._hash_of.pop(page)]
            self._blank.append(page)

    def release(self, pages: list[int], unlikely: bool = False) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start, which more prompts share
            self.holders[page] -= 1
            if self.holders[page] == 0:
                if page in self._hash_of:
                    (self._unlikely if unlikely else self._idle)[page] = None
                else:
                    self._blank.append(page)


class KVCache:
    """Which pages each sequence holds: prefix hits, growth, and expiry behind a window. The runner has the tensors."""

    def __init__(
        self, pages: int, page_size: int = PAGE_SIZE, window: int | None = None, share_prefixes: bool = True
    ) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self.window = window  # set only if no layer looks further back
        self.share_prefixes = share_prefixes

    def blank(self) -> "KVCache":
        """One like it, with nothing cached."""
        return KVCache(self.pool.size, self.page_size, self.window, self.share_prefixes)

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def has_room(self, sequences: Iterable[Sequence], step_tokens: int) -> bool:
        """Whether any pool but `pool` has what they all lack."""
        return True

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def shortfall(self, sequence: Sequence, step_tokens: int) -> int:
        """How many more pages it needs to get to the end of the tokens that it has."""
        most = self.pages_for(len(sequence.tokens)) - sequence.expired
        if self.window is not None:
            most = min(most, self.pages_for(self.window + step_tokens) + 1)
        return max(0, most - (len(sequence.pages) - sequence.expired))

    def grow(self, sequence: Sequence, stop: int) -> bool:
        """Give it pages for the positions before `stop`: all that it needs, or none."""
        missing = self.pages_for(stop) - len(sequence.pages)
        if missing > self.pool.free:
            return False
        sequence.pages += [self.pool.allocate() for _ in range(missing)]
        return True

    def grow_for_drafts(self, sequence: Sequence, stop: int, count: int) -> bool:
        """Make room for `count` drafts after position `stop - 1`."""
        return self.grow(sequence, stop + count)

    def plan(self, batch: list[Chunk], entries: list[Entry], present: Iterable[Sequence]) -> None:
        """Tell a step's spans what they use of any other pool."""

    def adopt(self, sequence: Sequence) -> int:
        """Skip ahead over pages that others have computed. Returns the number of tokens skipped."""
        have = len(sequence.pages)
        wanted = self._adoptable(sequence)
        found: dict[int, int] = {}
        best = unbroken_from = 0
        for index in wanted:
            page = self.pool.find(self._hash(sequence, index))
            if page is not None:
                found[index] = page
                if unbroken_from <= self._first_needed((index + 1) * self.page_size):
                    best = index + 1
            elif self.window is None:
                break
            else:
                unbroken_from = index + 1  # a gap is no obstacle once the window has passed it
        if not best or not (best := self._resumable(sequence, best)):
            return 0
        sequence.computed = best * self.page_size
        self._expire(sequence)
        sequence.expired = self._first_needed(sequence.computed)
        sequence.pages += [found[index] if index >= sequence.expired else SPARE_PAGE for index in range(have, best)]
        for page in sequence.pages[max(have, sequence.expired) :]:
            self.pool.share(page)
        return (best - have) * self.page_size

    def next_hash(self, sequence: Sequence) -> bytes | None:
        """The hash of the page that it would adopt next, if someone computed it."""
        wanted = self._adoptable(sequence)
        return self._hash(sequence, wanted.start) if wanted else None

    def filled(self, sequence: Sequence, start: int, stop: int) -> dict[bytes, int]:
        """The pages that positions `start` to `stop - 1` fill up, by hash."""
        indexes = range(start // self.page_size, stop // self.page_size) if self.share_prefixes else ()
        return {self._hash(sequence, index): sequence.pages[index] for index in indexes}

    def advance(self, sequence: Sequence, stop: int) -> None:
        """Record that the positions before `stop` are now computed."""
        if stop // self.page_size > sequence.computed // self.page_size:
            for digest, page in self.filled(sequence, sequence.computed, stop).items():
                self.pool.publish(page, digest)
        sequence.computed = stop
        if self.window is not None:
            self._expire(sequence)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages[sequence.expired :])
        sequence.pages, sequence.expired, sequence.computed = [], 0, 0

    # For the cache on disk

    @property
    def pools(self) -> dict[Kind, PagePool]:
        return {"pages": self.pool}

    def outlive(self) -> None:
        """From now on a disk keeps its prefixes, so that another worker may go on from the middle of a prompt."""

    def wanted(self, sequence: Sequence) -> range:
        """The indexes of the pages that it would adopt if they were cached. Their hashes are in `sequence.hashes`."""
        if wanted := self._adoptable(sequence):
            self._hash(sequence, wanted[-1])
        return wanted

    def needs(self, count: int) -> dict[Kind, range]:
        """The indexes that each pool must have, for a sequence to go on after `count` pages."""
        return {"pages": range(self._first_needed(count * self.page_size), count)}

    def worth_saving(self, sequence: Sequence, indexes: range, ending: bool) -> list[tuple[Kind, int]]:
        """What a disk should get of a sequence that has passed these pages, and may be `ending` there."""
        return [(kind, index) for kind in self.pools for index in indexes]

    def _resumable(self, sequence: Sequence, cached: int) -> int:
        """After how many of its `cached` pages a sequence can go on, if that is more than it has; or else 0."""
        return cached

    def _adoptable(self, sequence: Sequence) -> range:
        if not self.share_prefixes or sequence.computed != len(sequence.pages) * self.page_size:
            return range(0)
        # Pages hold no logits, so a position whose logits are needed must be computed again.
        limit = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        return range(len(sequence.pages), limit // self.page_size)

    def _first_needed(self, position: int) -> int:
        """The index of the first page that a query at `position` reads."""
        return 0 if self.window is None else max(0, position - self.window + 1) // self.page_size

    def _expire(self, sequence: Sequence) -> None:
        for index in range(sequence.expired, min(self._first_needed(sequence.computed), len(sequence.pages))):
            self.pool.release([sequence.pages[index]])
            sequence.pages[index] = SPARE_PAGE
            sequence.expired = index + 1

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes = sequence.hashes
        while len(hashes) <= index:
            start = len(hashes) * self.page_size
            previous = hashes[-1] if hashes else page_hash(sequence.request.cache_scope.encode(), [])
            for image in sequence.request.images:  # whose tokens are all alike
                if start <= image.start < start + self.page_size:
                    previous = page_hash(previous + image.digest.encode(), [])
            hashes.append(page_hash(previous, sequence.tokens[start : start + self.page_size]))
        return hashes[index]
