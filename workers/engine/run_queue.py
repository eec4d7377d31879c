"""Decides which sequences run and which wait. A running one holds a slot in the batch, and pages.

The oldest running sequence can take pages from any other, and the cache holds at least one sequence of full length.
So the oldest always gets to its end, and every sequence becomes the oldest unless it ends first.
"""

import time
from heapq import heappop, heappush

from workers.engine.fair_share import FairShare, WaitQueue, displaced_by
from workers.engine.kv_cache import KVCache
from workers.engine.sequence import Sequence
from workers.protocol.messages import Stats

FIRST_COOLDOWN = 32  # steps
LONGEST_COOLDOWN = 1024


class StepLimits:
    """How large a step may be. Running out of memory makes it smaller for a while."""

    def __init__(self, sequences: int, tokens: int) -> None:
        self._full = sequences, tokens
        self.restore()

    def restore(self) -> None:
        self.sequences, self.tokens = self._full
        self._cooldown = FIRST_COOLDOWN
        self._calm = 0  # steps since the limits last changed
        self._grown = False

    def shrink(self, sequences: int, tokens: int) -> None:
        """A step of this size did not fit."""
        self.tokens = max(1, min(self.tokens, tokens) // 2)
        if tokens <= 2 * sequences:  # otherwise it was mostly prompts, and shorter chunks may be enough
            self.sequences = max(1, sequences // 2)
        if self._grown:
            self._cooldown = min(2 * self._cooldown, LONGEST_COOLDOWN)
        self._calm, self._grown = 0, False

    def relax(self) -> None:
        """A step did fit."""
        self._calm += 1
        if self._calm < self._cooldown:
            return
        if (self.sequences, self.tokens) == self._full:
            self.restore()
        else:
            self.sequences, self.tokens = min(2 * self.sequences, self._full[0]), min(2 * self.tokens, self._full[1])
            self._calm, self._grown = 0, True


class RunQueue:
    """The running sequences and the waiting ones."""

    def __init__(self, cache: KVCache, step_tokens: int, limits: StepLimits, shares: FairShare, totals: Stats) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitQueue(shares)
        self.released: list[int] = []  # slots that the runner has not yet been told are free
        self._cache = cache
        self._step_tokens = step_tokens
        self._limits = limits
        self._shares = shares
        self._totals = totals
        self._free_slots = list(range(limits.sequences))  # a heap, so that a small batch keeps to the first few
        self._refused: tuple[Sequence, int] | None = None  # the last that didn't fit, and the pages to spare then

    def admit(self, sequence: Sequence) -> bool:
        """Let a waiting sequence run, if it fits."""
        if fits := self._fits(sequence):
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot, sequence.pages_sent, sequence.tokens_sent = heappop(self._free_slots), 0, 0
            self._refused = None
            if sequence.admitted is None:
                sequence.admitted = time.monotonic()
                self._totals.prefix_queries += len(sequence.tokens)
        return fits

    def admit_as_oldest(self, sequence: Sequence) -> None:
        """Let it run at any cost to the others. As the oldest, it can go on taking their pages."""
        while not self.admit(sequence):
            self.preempt(self.running[-1])
        self.running.insert(0, self.running.pop())

    def preempt(self, sequence: Sequence) -> None:
        """Send it back to wait. It will be recomputed, from whichever of its pages are still cached."""
        self._release(sequence)
        self.waiting.put_back(sequence)
        sequence.preempted = True
        self._totals.preemptions += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
            self._shares.leave(sequence.tenant)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self._shares.leave(sequence.tenant)

    def make_room(self, sequence: Sequence, count: int) -> bool:
        """Get pages for `count` more tokens, preempting the youngest sequences if need be."""
        while not self._cache.grow(sequence, sequence.computed + count):
            youngest = self.running[-1]
            if youngest is sequence or youngest.in_flight:
                return False
            self.preempt(youngest)
        return True

    def rebalance(self) -> None:
        """A tenant that has less than its share doesn't wait for another's answers to end."""
        first = self.waiting.first() if self._shares.contended else None
        while first and not self._fits(first) and (other := self._displaced_by(first)) and not other.in_flight:
            self.preempt(other)

    def has_newcomer(self) -> bool:
        """Whether a waiting sequence could run now, in a free slot or in another's."""
        first = self.waiting.first()
        return first is not None and (self._fits(first) or self._displaced_by(first) is not None)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence)
        heappush(self._free_slots, sequence.slot)
        self.released.append(sequence.slot)
        self._refused = None

    def _fits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence has a slot, and room for its prompt beside the prompts already begun."""
        if len(self.running) >= self._limits.sequences:
            return False
        owed = sum(self._cache.shortfall(each, self._step_tokens) for each in self.running)
        spare = self._cache.pool.free - owed
        if self._refused and self._refused[0] is sequence and spare <= self._refused[1]:
            return False  # looking up a long prompt's pages again would slow every step while it waits
        self._cache.adopt(sequence)
        fits = owed + self._cache.shortfall(sequence, self._step_tokens) <= self._cache.pool.free
        if fits and not self._cache.has_room([*self.running, sequence], self._step_tokens):
            fits = False
        self._cache.release(sequence)
        if not fits and all(each.decoding for each in self.running):  # or one may yet compute pages that it can share
            self._refused = sequence, spare
        return fits

    def _displaced_by(self, sequence: Sequence) -> Sequence | None:
        if not self._shares.contended:
            return None
        pages = self._cache.shortfall(sequence, self._step_tokens)
        return displaced_by(sequence, pages, self.running, self._limits.sequences, self._cache.pool.size)
