"""The responses that `previous_response_id` can name."""

import sys
from collections import Counter, OrderedDict
from typing import NamedTuple


class Stored(NamedTuple):
    """All as JSON, so that its size is known."""

    response: bytes
    earlier: tuple[bytes, ...]  # every item before its output, so that it needs no other response
    output: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return sum(map(sys.getsizeof, (self.response, *self.earlier, *self.output)))


class Store:
    """In memory, bounded, and private to each API key.

    When it is full, the key that holds the most loses its least recently used: a busy key can't empty the others'.
    """

    def __init__(self, max_count: int = 10_000, max_bytes: int = 128 * 2**20) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._shelves: dict[str, OrderedDict[str, Stored]] = {}  # by owner, which is an API key's name
        self._counts = Counter[str]()
        self._bytes = Counter[str]()

    def put(self, owner: str, response_id: str, stored: Stored) -> bool:
        """False if it is too large to keep."""
        if stored.size > self._max_bytes:
            return False
        self._shelves.setdefault(owner, OrderedDict())[response_id] = stored
        self._counts[owner] += 1
        self._bytes[owner] += stored.size
        for held, limit in ((self._counts, self._max_count), (self._bytes, self._max_bytes)):
            while held.total() > limit:
                ((largest, _),) = held.most_common(1)
                self.delete(largest, next(iter(self._shelves[largest])))
        return self.get(owner, response_id) is not None

    def get(self, owner: str, response_id: str) -> Stored | None:
        shelf = self._shelves.get(owner)
        if shelf is None or response_id not in shelf:
            return None
        shelf.move_to_end(response_id)
        return shelf[response_id]

    def delete(self, owner: str, response_id: str) -> None:
        self._bytes[owner] -= self._shelves[owner].pop(response_id).size
        self._counts[owner] -= 1
        if not self._counts[owner]:
            del self._shelves[owner], self._counts[owner], self._bytes[owner]
