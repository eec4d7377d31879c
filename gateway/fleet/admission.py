"""Bounds the work that waits for each model, and keeps room in it for every key.

This decides only who may wait. The order in which they are served is the workers' to decide, by the same weights.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.caller import Key
from gateway.errors import ApiError
from gateway.fleet.fleet import Fleet

RETRY_SECONDS = 1


class Admission:
    def __init__(self, fleet: Fleet, max_queue: int) -> None:
        self.max_queue = max_queue
        self._fleet = fleet
        self._held: defaultdict[str, Counter[Key]] = defaultdict(Counter)  # answers under way, by model

    @contextmanager
    def admit(self, model: str, key: Key) -> Iterator[None]:
        """Hold a place for one answer, or refuse."""
        self._check(model, key)
        with self.hold(model, key, 1):
            yield

    @contextmanager
    def hold(self, model: str, key: Key, answers: int) -> Iterator[None]:
        """For the further answers of a request that was admitted."""
        held = self._held[model]
        held[key] += answers
        try:
            yield
        finally:
            held[key] -= answers
            if not held[key]:
                del held[key]

    def _check(self, model: str, key: Key) -> None:
        held = self._held[model]
        seats = sum(each.stats.seats for each in self._fleet.workers if each.state == "ready" and model in each.names)
        room = max(1, seats) + self.max_queue
        if (total := held.total()) < room:
            return
        # A full queue still takes a key that has less than its share, and so can grow to twice its size.
        rivals = held.keys() - {key}
        share = room * key.weight / (key.weight + sum(each.weight for each in rivals))
        if key.name and held[key] >= share:
            message = f"{model} is busy, and this key already has {held[key]} answers under way. Send fewer at once."
            raise ApiError(message, status=429, code="queue_full", retry_after=RETRY_SECONDS)
        if held[key] >= share or total >= 2 * room:
            message = f"{model} has {total} answers under way, which fills its workers and --max-queue. Try again soon."
            raise ApiError(message, status=503, code="overloaded", retry_after=RETRY_SECONDS)
