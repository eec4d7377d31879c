"""The cache of a model with a sliding window in only some layers, as Gemma has.

The windowed layers have a smaller pool of their own, whose pages a sequence gives back as its window passes them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from workers.engine.kv_cache import PAGE_SIZE, SPARE_PAGE, Kind, KVCache, PagePool
from workers.engine.sequence import Chunk, Sequence
from workers.engine.step import Entry


@dataclass
class WindowPages:
    """One sequence's pages in the windowed pool, as many as it has in the other."""

    pages: list[int] = field(default_factory=list)
    expired: int = 0  # how many of them it has given back
    resumed: int = 0  # the length that it last skipped to
    branch: int = 0  # how many of its tokens had cached pages in the other pool


class WindowedCache(KVCache):
    """A prefix can be reused if its last window is cached here too.

    So that one long prompt doesn't push out every other's last window, its expired pages are the first to go. Those
    before its end and before a branch, where a later prompt is likely to go on, are cached as usual.
    """

    def __init__(self, pages: int, window_pages: int, window: int, page_size: int = PAGE_SIZE) -> None:
        super().__init__(pages, page_size)
        self.window_pool = PagePool(window_pages)
        self.reach = window
        self._held: dict[Sequence, WindowPages] = {}

    def blank(self) -> "WindowedCache":
        return WindowedCache(self.pool.size, self.window_pool.size, self.reach, self.page_size)

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self.window_pool.free / self.window_pool.size)

    def has_room(self, sequences: Iterable[Sequence], step_tokens: int) -> bool:
        most = self.pages_for(self.reach + step_tokens) + 1
        owed = 0
        for each in sequences:
            held = self._held[each]
            owed += max(0, min(most, self.pages_for(len(each.tokens)) - held.expired) - len(held.pages) + held.expired)
        return owed <= self.window_pool.free

    def grow(self, sequence: Sequence, stop: int) -> bool:
        missing = self.pages_for(stop) - len(sequence.pages)
        if missing > self.window_pool.free or not super().grow(sequence, stop):
            return False
        self._held[sequence].pages += [self.window_pool.allocate() for _ in range(missing)]
        return True

    def adopt(self, sequence: Sequence) -> int:
        held = self._held.setdefault(sequence, WindowPages())
        if skipped := super().adopt(sequence):
            first = self._window_start(sequence.computed)
            for index in range(len(held.pages), len(sequence.pages)):
                page = self.window_pool.find(self._hash(sequence, index)) if index >= first else None
                held.pages.append(page or SPARE_PAGE)
                if page:
                    self.window_pool.share(page)
            held.resumed = sequence.computed
            self._pass(sequence, held)
        return skipped

    def plan(self, batch: list[Chunk], entries: list[Entry], present: Iterable[Sequence]) -> None:
        for chunk, entry in zip(batch, entries, strict=True):
            entry.span.window_pages = self._held[chunk.sequence].pages[entry.span.first_page :]

    def advance(self, sequence: Sequence, stop: int) -> None:
        held = self._held[sequence]
        for index in range(sequence.computed // self.page_size, stop // self.page_size):
            self.window_pool.publish(held.pages[index], self._hash(sequence, index))
        super().advance(sequence, stop)
        self._pass(sequence, held)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if held := self._held.pop(sequence, None):
            self.window_pool.release(held.pages[held.expired :])

    @property
    def pools(self) -> dict[Kind, PagePool]:
        return super().pools | {"window": self.window_pool}

    def needs(self, count: int) -> dict[Kind, range]:
        return super().needs(count) | {"window": range(self._window_start(count * self.page_size), count)}

    def _resumable(self, sequence: Sequence, cached: int) -> int:
        held, best, unbroken_from = self._held[sequence], 0, 0
        held.branch = max(held.branch, cached * self.page_size)
        for index in range(len(held.pages), cached):
            if self.window_pool.find(self._hash(sequence, index)) is None:
                unbroken_from = index + 1
            if unbroken_from <= self._window_start((index + 1) * self.page_size):
                best = index + 1
        return best

    def _window_start(self, position: int) -> int:
        """The index of the first page that a windowed layer's query at `position` reads."""
        return max(0, position - self.reach + 1) // self.page_size

    def _pass(self, sequence: Sequence, held: WindowPages) -> None:
        """Give back the pages that are behind the window."""
        for index in range(held.expired, self._window_start(sequence.computed)):
            page, held.pages[index], held.expired = held.pages[index], SPARE_PAGE, index + 1
            if page != SPARE_PAGE:
                ends = held.resumed, held.branch, sequence.prompt_length
                # Two pages more, since the next turn may part from this prompt a little before its end.
                wanted = any(self._window_start(end) - 2 <= index <= end // self.page_size for end in ends if end)
                self.window_pool.release([page], unlikely=not wanted)
