"""Which pages each sequence holds: prefix hits, growth, and expiry behind a sliding window."""

from workers.engine.pages import SPARE_PAGE, PagePool, page_hash
from workers.engine.sequence import Sequence

PAGE_SIZE = 16


class KVCache:
    """The bookkeeping only. The tensors belong to the runner."""

    def __init__(
        self, pages: int, page_size: int = PAGE_SIZE, window: int | None = None, share_prefixes: bool = True
    ) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self.window = window  # set only if no layer looks further back
        self.share_prefixes = share_prefixes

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
        if not best:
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
        for digest, page in self.filled(sequence, sequence.computed, stop).items():
            self.pool.publish(page, digest)
        sequence.computed = stop
        self._expire(sequence)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages[sequence.expired :])
        sequence.pages, sequence.expired, sequence.computed, sequence.state = [], 0, 0, None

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
            previous = hashes[-1] if hashes else page_hash(sequence.request.cache_salt.encode(), [])
            hashes.append(page_hash(previous, sequence.tokens[start : start + self.page_size]))
        return hashes[index]
