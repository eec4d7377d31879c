"""Chooses the worker that can start an answer most cheaply.

Workers don't report what they have cached. Each gateway remembers what it sent where, up to the size of that
worker's cache. A wrong guess costs only a prefill, so this state may be lost or differ between gateways.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from gateway.fleet.worker import Worker
from workers.protocol.messages import Image

BLOCK = 32  # tokens
# Costs are in prompt tokens. A neighbour adds a row to each of an answer's steps, which is about one prompt token.
NEIGHBOUR = 128
KEYED = 4.5 * NEIGHBOUR  # a client that sends a cache key prefers its cache to a slightly shorter queue


def blocks(tokens: list[int], salt: str, images: Sequence[Image] = ()) -> list[int]:
    """A name for each prefix that is a whole number of blocks."""
    names, name = [], hash(salt)
    if images:  # whose tokens are all alike
        tokens = tokens.copy()
        for image in images:
            tokens[image.start] = hash(image.digest)
    for stop in range(BLOCK, len(tokens) + 1, BLOCK):
        names.append(name := hash((name, *tokens[stop - BLOCK : stop])))
    return names


class PrefixIndex:
    """What one life of a worker has probably cached."""

    def __init__(self, worker: Worker) -> None:
        self.instance = worker.instance
        deployment = worker.handshake.deployment if worker.handshake else None
        self._size = deployment.kv_tokens // BLOCK if deployment and deployment.runner != "per-sequence" else 0
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.in_use: Counter[int] = Counter()

    def note(self, prefix: list[int]) -> None:
        for name in reversed(prefix):  # as in the worker, a prefix's end is evicted before its start
            self._cached[name] = None
            self._cached.move_to_end(name)
        while len(self._cached) > self._size:
            self._cached.popitem(last=False)

    def saving(self, prefix: list[int]) -> float:
        """The prompt tokens that it would not compute.

        A block in use counts for less: another worker could share it.
        """
        saved = 0.0
        for name in prefix:
            if name not in self._cached:
                break
            saved += BLOCK / (1 + self.in_use[name]) ** 2
        return saved


class Router:
    """The choice among a model's workers, by their load and by what they have cached."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Worker, PrefixIndex] = WeakKeyDictionary()
        self._turn = 0

    def choose(self, ready: list[Worker], prefix: list[int], cache_key: str | None = None) -> Worker:
        if len(ready) == 1:
            return ready[0]
        home = max(ready, key=lambda worker: rendezvous_score(cache_key, worker)) if cache_key else None

        def cost(worker: Worker) -> float:
            return NEIGHBOUR * worker.load - self._index(worker).saving(prefix) - KEYED * (worker is home)

        self._turn = (self._turn + 1) % len(ready)  # equals take turns
        return min(ready[self._turn :] + ready[: self._turn], key=cost)

    @contextmanager
    def sending(self, worker: Worker, prefix: list[int]) -> Iterator[PrefixIndex]:
        index = self._index(worker)
        index.note(prefix)
        index.in_use.update(prefix)
        try:
            yield index
        finally:
            for name in prefix:
                index.in_use[name] -= 1
                if not index.in_use[name]:
                    del index.in_use[name]

    def _index(self, worker: Worker) -> PrefixIndex:
        index = self._indexes.get(worker)
        if index is None or index.instance != worker.instance:
            index = self._indexes[worker] = PrefixIndex(worker)
        return index


def rendezvous_score(key: str, worker: Worker) -> bytes:
    """A hash that gives a key the same worker at every gateway, and keeps it when others come and go."""
    return hashlib.blake2b(f"{key} {worker.id}".encode(), digest_size=8).digest()
