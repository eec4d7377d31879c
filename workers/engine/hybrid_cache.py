"""The cache of a hybrid model, some of whose layers keep a recurrent state where others keep pages.

A state is good at one token only. So a prefix can be reused only up to a snapshot: a state that was saved at a page's
end, under that page's hash. Each running sequence also has a state slot of its own, which its steps overwrite.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from workers.engine.kv_cache import PAGE_SIZE, Kind, KVCache, PagePool
from workers.engine.sequence import Chunk, Sequence
from workers.engine.step import Entry

OWN = 0  # in place of a snapshot's number: the sequence's own slot
TAIL = 8  # a template ends a prompt with up to so many tokens that the next turn's leaves out
MOST_BRANCHES = 2  # snapshots for them in one chunk
SPACING = 2048  # tokens between a long prompt's snapshots, if a disk keeps them


@dataclass
class Place:
    """One sequence's hold on the snapshots."""

    state: int = OWN  # where its state after `computed` tokens is
    saves: deque[dict[int, int]] = field(default_factory=deque)  # for each chunk in flight: snapshots by length
    drafts: dict[int, int] = field(default_factory=dict)  # set aside for its next chunk
    latest: bytes | None = None  # the hash of its last snapshot, which its next one replaces
    borrowed: bool = False  # another sequence saved `state`
    branch: int = 0  # how many of its tokens had cached pages


class HybridCache(KVCache):
    """State slot 0 is always blank. Then comes one for each seat, and then the snapshots.

    Each chunk saves the last page's end that it passes, which leaves a snapshot wherever an answer ends or is cut off.
    Those at a prompt's end, and where prompts branch, are kept when their sequence moves on.
    """

    def __init__(self, pages: int, seats: int, snapshots: int, page_size: int = PAGE_SIZE) -> None:
        super().__init__(pages, page_size)
        self.snapshots = PagePool(snapshots)
        self.spacing: int | None = None
        self._seats = seats
        self._places: dict[Sequence, Place] = {}
        self._kept: set[int] = set()

    def blank(self) -> "HybridCache":
        return HybridCache(self.pool.size, self._seats, self.snapshots.size, self.page_size)

    def adopt(self, sequence: Sequence) -> int:
        place = self._places.setdefault(sequence, Place())
        if skipped := super().adopt(sequence):
            digest = self._hash(sequence, sequence.computed // self.page_size - 1)
            snapshot = self.snapshots.find(digest)
            assert snapshot is not None
            self.snapshots.share(snapshot)
            self._release([place.state])
            place.state, place.borrowed = snapshot, True
            self._replace_latest(place, digest)
        return skipped

    def grow_for_drafts(self, sequence: Sequence, stop: int, count: int) -> bool:
        """Any draft may be the last that stands, so the state after each is saved."""
        if count > self.snapshots.free or not super().grow_for_drafts(sequence, stop, count):
            return False
        self._places[sequence].drafts = {length: self._allocate() for length in range(stop + 1, stop + count + 1)}
        return True

    def plan(self, batch: list[Chunk], entries: list[Entry], present: Iterable[Sequence]) -> None:
        readers = [each for each in present if not each.decoding] if any(chunk.size > 1 for chunk in batch) else []
        for chunk, entry in zip(batch, entries, strict=True):
            place = self._places[chunk.sequence]
            source = place.saves[-1].get(chunk.start, OWN) if place.saves else place.state
            if place.borrowed:
                self._kept.add(source)
            saves, place.drafts, place.borrowed = place.drafts, {}, False
            real = chunk.stop - len(chunk.drafts)
            if (last := real - real % self.page_size) > chunk.start:
                lasting = self._lasting(chunk, place, readers)
                for length in sorted({*lasting, last})[: self.snapshots.free]:
                    saves[length] = self._allocate()
                    if length in lasting:
                        self._kept.add(saves[length])
            place.saves.append(saves)
            slots = {real: chunk.sequence.slot + 1} | {length: self._seats + each for length, each in saves.items()}
            entry.span.saves = sorted(slots.items())
            if source != OWN:
                entry.span.source = self._seats + source

    def advance(self, sequence: Sequence, stop: int) -> None:
        super().advance(sequence, stop)
        place = self._places[sequence]
        saves = place.saves.popleft()
        self._release([place.state])
        place.state = saves.get(stop, OWN)
        for length, snapshot in sorted(saves.items()):
            digest = None
            if length <= stop and length % self.page_size == 0:
                self.snapshots.publish(snapshot, digest := self._hash(sequence, length // self.page_size - 1))
                if snapshot in self._kept:
                    self._kept.add(self.snapshots.find(digest) or snapshot)  # its twin may have got there first
            if length != stop:
                self._release([snapshot])
            if digest:
                self._replace_latest(place, digest)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if place := self._places.pop(sequence, None):
            self._release([place.state, *(each for saves in (*place.saves, place.drafts) for each in saves.values())])

    @property
    def pools(self) -> dict[Kind, PagePool]:
        return super().pools | {"states": self.snapshots}

    def outlive(self) -> None:
        self.spacing = SPACING

    def needs(self, count: int) -> dict[Kind, range]:
        return super().needs(count) | {"states": range(count - 1, count)}

    def worth_saving(self, sequence: Sequence, indexes: range, ending: bool) -> list[tuple[Kind, int]]:
        """A snapshot is as large as hundreds of pages, so only the lasting ones are, and the last."""
        hashes, find = sequence.hashes, self.snapshots.find
        states = [index for index in indexes if find(hashes[index]) in self._kept]
        if ending:
            states += islice((index for index in reversed(range(indexes.stop)) if find(hashes[index])), 1)
        return [("pages", index) for index in indexes] + [("states", index) for index in states]

    def _resumable(self, sequence: Sequence, cached: int) -> int:
        self._places[sequence].branch = cached * self.page_size
        counts = range(cached, len(sequence.pages), -1)
        return next((count for count in counts if self.snapshots.find(self._hash(sequence, count - 1))), 0)

    def _lasting(self, chunk: Chunk, place: Place, readers: list[Sequence]) -> set[int]:
        """The lengths within a chunk whose snapshots other prompts will want."""
        sequence, size = chunk.sequence, self.page_size
        if chunk.follows is not None or chunk.drafts:
            return set()
        shared = Counter(self._shared_pages(chunk, other) * size for other in readers if other is not sequence)
        branches = [length for length, _ in shared.most_common() if chunk.start < length <= chunk.stop]
        lengths = [(sequence.prompt_length - TAIL) // size * size, place.branch, *branches[:MOST_BRANCHES]]
        if self.spacing and chunk.stop <= sequence.prompt_length:
            lengths.append(chunk.stop - chunk.stop % self.spacing)
        return {length for length in lengths if chunk.start < length <= chunk.stop}

    def _shared_pages(self, chunk: Chunk, other: Sequence) -> int:
        """How many pages `other` could take from the chunk's sequence, counted to just past the chunk."""
        sequence, size = chunk.sequence, self.page_size
        most = min(chunk.stop // size + 1, len(sequence.tokens) // size, (len(other.tokens) - 1) // size)
        first = min(chunk.start // size, most)
        return bisect_left(range(most), True, first, key=lambda at: self._hash(sequence, at) != self._hash(other, at))

    def _replace_latest(self, place: Place, digest: bytes) -> None:
        snapshot = self.snapshots.find(place.latest) if place.latest else None
        if snapshot is not None and snapshot not in self._kept:
            self.snapshots.forget(snapshot)
        place.latest = digest

    def _allocate(self) -> int:
        snapshot = self.snapshots.allocate()
        self._kept.discard(snapshot)
        return snapshot

    def _release(self, snapshots: list[int]) -> None:
        self.snapshots.release([each for each in snapshots if each != OWN])
