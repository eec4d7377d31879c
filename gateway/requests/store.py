"""The responses that `previous_response_id` can name."""

import math
import sys
import time
from collections import Counter, OrderedDict
from typing import NamedTuple

MEMORY_BYTES = 128 * 2**20


class StoredResponse(NamedTuple):
    """A response and its conversation, all as JSON so that its size is known."""

    response: bytes
    earlier: tuple[bytes, ...]  # every item before its output, so that it needs no other response
    output: tuple[bytes, ...]
    created_at: float = 0  # since the epoch; the store sets it

    @property
    def size(self) -> int:
        return sum(map(sys.getsizeof, (self.response, *self.earlier, *self.output)))


class ResponseStore:
    """Stored responses: in memory, bounded, and private to each API key.

    When it is full, the key that holds the most loses its least recently used: a busy key can't empty the others'.
    """

    def __init__(self, max_count: int = 10_000, max_bytes: int = MEMORY_BYTES) -> None:
        self.max_bytes = max_bytes
        self.ttl = math.inf
        self._max_count = max_count
        self._shelves: dict[str, OrderedDict[str, StoredResponse]] = {}  # by owner, which is an API key's name
        self._counts = Counter[str]()
        self._bytes = Counter[str]()

    def put(self, owner: str, response_id: str, stored: StoredResponse) -> bool:
        """Store a response. Returns False if it is too large to keep."""
        if stored.size > self.max_bytes:
            return False
        self._shelves.setdefault(owner, OrderedDict())[response_id] = stored._replace(created_at=time.time())
        self._counts[owner] += 1
        self._bytes[owner] += stored.size
        self._make_room()
        return self.get(owner, response_id) is not None

    def get(self, owner: str, response_id: str) -> StoredResponse | None:
        if (stored := self.peek(owner, response_id)) is not None:
            self._shelves[owner].move_to_end(response_id)
        return stored

    def peek(self, owner: str, response_id: str) -> StoredResponse | None:
        """As `get`, but it is no use of the response."""
        stored = self._shelves[owner].get(response_id) if owner in self._shelves else None
        return stored if stored is not None and time.time() - stored.created_at < self.ttl else None

    def delete(self, owner: str, response_id: str) -> None:
        self._bytes[owner] -= self._shelves[owner].pop(response_id).size
        self._counts[owner] -= 1
        if not self._counts[owner]:
            del self._shelves[owner], self._counts[owner], self._bytes[owner]

    def trim(self) -> None:
        """Drop what has expired, and what a lowered limit has no room for."""
        for owner, shelf in list(self._shelves.items()):
            for response_id in [each for each in shelf if self.peek(owner, each) is None]:
                self.delete(owner, response_id)
        self._make_room()

    def _make_room(self) -> None:
        for held, limit in ((self._counts, self._max_count), (self._bytes, self.max_bytes)):
            while held.total() > limit:
                ((largest, _),) = held.most_common(1)
                self.delete(largest, next(iter(self._shelves[largest])))
