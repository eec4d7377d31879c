"""Decides which sequences run and which wait. A running one holds a seat in the batch, and pages.

The oldest running sequence can take pages from any other, and the cache holds at least one sequence of full length.
So the oldest always gets to its end, and every sequence becomes the oldest unless it ends first.
"""

from workers.engine.cache import KVCache
from workers.engine.limits import Limits
from workers.engine.sequence import Sequence
from workers.engine.shares import Queue, Shares, displaced_by
from workers.engine.tally import Tally


class Seating:
    def __init__(self, cache: KVCache, step_tokens: int, limits: Limits, shares: Shares, tally: Tally) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting = Queue(shares)
        self._cache = cache
        self._step_tokens = step_tokens
        self._limits = limits
        self._shares = shares
        self._tally = tally

    def admit(self, sequence: Sequence) -> bool:
        """Let a waiting sequence run, if it fits."""
        if fits := self._fits(sequence):
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._tally.admitted(sequence)
        return fits

    def admit_as_oldest(self, sequence: Sequence) -> None:
        """Let it run at any cost to the others. As the oldest, it can go on taking their pages."""
        while not self.admit(sequence):
            self.preempt(self.running[-1])
        self.running.insert(0, self.running.pop())

    def preempt(self, sequence: Sequence) -> None:
        """Send it back to wait. It will be recomputed, from whichever of its pages are still cached."""
        self.running.remove(sequence)
        self.waiting.put_back(sequence)
        self._cache.release(sequence)
        sequence.preempted = True
        self._tally.totals.preemptions += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._cache.release(sequence)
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
        """Whether a waiting sequence could run now, in a free seat or in another's."""
        first = self.waiting.first()
        return first is not None and (self._fits(first) or self._displaced_by(first) is not None)

    def _fits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence has a seat, and room for its prompt beside the prompts already begun."""
        if len(self.running) >= self._limits.seats:
            return False
        self._cache.adopt(sequence)
        needed = sum(self._cache.shortfall(each, self._step_tokens) for each in (*self.running, sequence))
        fits = needed <= self._cache.pool.free
        self._cache.release(sequence)
        return fits

    def _displaced_by(self, sequence: Sequence) -> Sequence | None:
        if not self._shares.contended:
            return None
        pages = self._cache.shortfall(sequence, self._step_tokens)
        return displaced_by(sequence, pages, self.running, self._limits.seats, self._cache.pool.size)
