"""Shares a worker's tokens between tenants, by weight.

Each tenant has a count of the tokens computed for it, divided by its weight, and the lowest count goes first. A
tenant that was not kept waiting starts level with those that were, so it can't save up a claim.
"""

from collections import Counter, deque
from collections.abc import Collection

from workers.engine.sequence import Sequence


class FairShare:
    """Each tenant's count."""

    def __init__(self) -> None:
        self.served: dict[str, float] = {}
        self._present: Counter[str] = Counter()

    def join(self, tenant: str, waiting: Collection[str]) -> None:
        """`waiting` are the tenants whose work is being held back."""
        if not self._present:
            self.served.clear()
        self.level(tenant, waiting)
        self._present[tenant] += 1

    def level(self, tenant: str, waiting: Collection[str]) -> None:
        if tenant not in waiting:
            level = min(map(self.served.__getitem__, waiting), default=max(self.served.values(), default=0))
            self.served[tenant] = max(level, self.served.get(tenant, 0))

    def leave(self, tenant: str) -> None:
        self._present[tenant] -= 1
        if not self._present[tenant]:
            del self._present[tenant]

    def charge(self, tenant: str, weight: float, tokens: int) -> None:
        self.served[tenant] += tokens / weight

    @property
    def contended(self) -> bool:
        return len(self._present) > 1


class WaitQueue:
    """The waiting sequences, in a line for each tenant."""

    def __init__(self, shares: FairShare) -> None:
        self.lines: dict[str, deque[Sequence]] = {}
        self._shares = shares

    def __len__(self) -> int:
        return sum(map(len, self.lines.values()))

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.lines.get(sequence.tenant, ())

    def first(self) -> Sequence | None:
        if not self.lines:
            return None
        return self.lines[min(self.lines, key=self._rank)][0]

    def add(self, sequence: Sequence) -> None:
        self._shares.join(sequence.tenant, self.lines)
        self.lines.setdefault(sequence.tenant, deque()).append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._shares.level(sequence.tenant, self.lines)  # or it might take back at once the place that it gave up
        self.lines.setdefault(sequence.tenant, deque()).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        line = self.lines[sequence.tenant]
        line.remove(sequence)
        if not line:
            del self.lines[sequence.tenant]

    def paused(self, running: list[Sequence]) -> set[str]:
        """When the turn is a prompt's whose tenant has no backlog, those that have one sit the step out."""
        backlogged = {tenant for tenant, line in self.lines.items() if len(line) > 1}
        if not backlogged or not self._shares.contended:
            return set()
        readers = [*self.lines, *(each.tenant for each in running if not each.decoding)]
        return set() if min(readers, key=self._rank) in backlogged else backlogged

    def _rank(self, tenant: str) -> tuple[float, int]:
        """The lowest has the next turn."""
        return self._shares.served[tenant], len(self.lines.get(tenant, ()))


def displaced_by(newcomer: Sequence, pages: int, running: list[Sequence], seats: int, pool: int) -> Sequence | None:
    """The sequence that should make way for one that needs `pages`: its tenant would still hold more of the worker."""
    held: dict[str, list[Sequence]] = {}
    for sequence in running:
        held.setdefault(sequence.tenant, []).append(sequence)

    def share(sequences: list[Sequence], weight: float, more_seats: int = 0, more_pages: int = 0) -> float:
        used = sum(len(each.pages) - each.expired for each in sequences) + more_pages
        return max((len(sequences) + more_seats) / seats, used / pool) / weight

    wanted = share(held.pop(newcomer.tenant, []), newcomer.request.weight, 1, pages)
    kept = {own[-1]: share(own[:-1], own[-1].request.weight) for own in held.values()}
    return max((each for each in kept if kept[each] >= wanted), key=kept.__getitem__, default=None)
