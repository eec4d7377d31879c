"""Brings prefixes back from disk. The sequence that wants one keeps its place and waits, and the others go on."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workers.engine.disk.folder import Folder
from workers.engine.disk.items import Item, Pools
from workers.engine.kv_cache import Kind
from workers.engine.sequence import Sequence
from workers.engine.step import is_out_of_memory

T = TypeVar("T")

MOST_AHEAD = 256 << 20  # bytes read, and not yet in a pool
QUICK_SECONDS = 0.002  # most look-ups miss at once, and waiting so long for that saves the sequence a step
STALLED_SECONDS = 10


@dataclass
class Load:
    """What one sequence is waiting for."""

    lookup: Future[list[Item]] | None
    unread: deque[Item] = field(default_factory=deque)
    due: deque[Item] = field(default_factory=deque)  # being read, perhaps for another sequence

    def __bool__(self) -> bool:
        return bool(self.lookup or self.unread or self.due)


class Batch(NamedTuple):
    """Items of one kind that are being read. The result has the whole ones, and their bytes."""

    items: list[Item]
    size: int
    result: Future[tuple[list[Item], memoryview]]


class Loader:
    """The engine's thread calls the public methods. Look-ups have a thread apart, so that a miss waits for no read."""

    def __init__(self, pools: Pools, folder: Folder, wake: Callable[[], None], rescue: Callable[[], None]) -> None:
        self.pages = 0  # how many it has loaded
        self._pools = pools
        self._folder = folder
        self._wake = wake
        self._rescue = rescue
        self._finder = ThreadPoolExecutor(1, "kv-find")
        self._readers = ThreadPoolExecutor(2, "kv-read")
        self._loads: dict[Sequence, Load] = {}
        self._batches: deque[Batch] = deque()
        self._reading: set[Item] = set()
        self._jobs: deque[Future[Any]] = deque()
        self._progressed = 0.0  # when the oldest job became that
        self._stalled = False

    @property
    def busy(self) -> bool:
        return any(self._loads.values())

    def is_loading(self, sequence: Sequence) -> bool:
        if (load := self._loads.get(sequence)) is None:
            wanted = range(0) if self._stalled else self._pools.cache.wanted(sequence)
            lookup = self._submit(self._finder, self._look_up, sequence.hashes, wanted) if wanted else None
            load = self._loads[sequence] = Load(lookup)
            if lookup:
                wait([lookup], QUICK_SECONDS)
                self._read_ahead()
        return bool(load)

    def work(self, running: list[Sequence], seconds: float) -> None:
        """Move what has been read into the pools, for so long but at least one batch, and ask for more."""
        present, deadline = set(running), time.perf_counter() + seconds
        self._loads = {sequence: load for sequence, load in self._loads.items() if sequence in present}
        self._watch()
        while self._batches and self._batches[0].result.done():
            batch = self._batches.popleft()
            self._reading.difference_update(batch.items)
            self._install(*batch.result.result())
            self._wake()
            if time.perf_counter() >= deadline:
                break
        self._read_ahead()

    def _read_ahead(self) -> None:
        loads = [load for load in self._loads.values() if load]
        for load in loads:
            self._take_lookup(load)
        ahead = sum(batch.size for batch in self._batches)
        while ahead < MOST_AHEAD and any(load.unread for load in loads):  # in turns, so that a short one ends soon
            ahead += self._read_more(min((load for load in loads if load.unread), key=lambda load: len(load.due)))
        for load in loads:
            while load.due and load.due[0] not in self._reading:
                load.due.popleft()
            if not load:
                self._wake()

    def _watch(self) -> None:
        """While the disk hangs, as a network's can, sequences compute their prompts."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft()
            self._progressed = time.monotonic()
        self._stalled = bool(self._jobs) and time.monotonic() - self._progressed > STALLED_SECONDS
        if self._stalled and self.busy:
            self._folder.warn("%s doesn't answer, so prompts are computed until it does.", self._folder.path)
            self._loads = {sequence: Load(None) for sequence in self._loads}
            self._wake()

    def _take_lookup(self, load: Load) -> None:
        if load.lookup and load.lookup.done():
            for item in load.lookup.result():
                if page := self._pools.find(item):  # used just now, so that the pages to come don't evict it
                    self._pools.of[item.kind].share(page)
                    self._pools.of[item.kind].release([page])
                else:
                    load.unread.append(item)
            load.lookup = None

    def _read_more(self, load: Load) -> int:
        """Returns the bytes asked for."""
        kind, items = load.unread[0].kind, list[Item]()
        while load.unread and load.unread[0].kind == kind and len(items) < self._pools.batch_size(kind):
            load.due.append(item := load.unread.popleft())
            if item not in self._reading and self._pools.find(item) is None:
                items.append(item)
        if size := len(items) * self._pools.tensors.sizes[kind]:
            self._reading.update(items)
            self._batches.append(Batch(items, size, self._submit(self._readers, self._read, items)))
        return size

    def _install(self, items: list[Item], data: memoryview) -> None:
        """They become idle cached pages, which their sequence then adopts like any others."""
        if not items:
            return
        kind = items[0].kind
        pool, tensors = self._pools.of[kind], self._pools.tensors
        pages = [pool.allocate() for _ in items[: pool.free]]
        self._rescue()
        try:
            if pages:
                tensors.write(kind, pages, data[: len(pages) * tensors.sizes[kind]])
            for page, item in zip(pages, items, strict=False):
                pool.publish(page, item.digest)
            self.pages += len(pages) * (kind == "pages")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._folder.warn("There was no memory to load cached prefixes from --kv-dir.")
        finally:
            pool.release(pages)

    def _submit(self, threads: ThreadPoolExecutor, job: Callable[..., T], *arguments: Any) -> Future[T]:
        if not self._jobs:
            self._progressed = time.monotonic()
        self._jobs.append(future := threads.submit(job, *arguments))
        future.add_done_callback(lambda _: self._wake())
        return future

    # On the other threads

    def _look_up(self, hashes: list[bytes], wanted: range) -> list[Item]:
        """All that the furthest point needs from which a sequence could go on. Some of it may be in the pools."""
        cache, best = self._pools.cache, wanted.start
        furthest = cache.needs(wanted.stop)
        gaps: dict[Kind, int] = dict.fromkeys(furthest, -1)  # the last page that each kind lacks
        for index in wanted:
            for kind in gaps:
                item = Item(kind, hashes[index])
                if self._pools.find(item) is None and not self._folder.has(item):
                    gaps[kind] = index
            if all(gaps[kind] < needed.start for kind, needed in cache.needs(index + 1).items()):
                best = index + 1
            elif any(gaps[kind] >= needed.start for kind, needed in furthest.items()):
                break
        needs = cache.needs(best).items()
        return [Item(kind, hashes[index]) for kind, needed in needs for index in needed if index >= wanted.start]

    def _read(self, items: list[Item]) -> tuple[list[Item], memoryview]:
        size, whole = self._pools.tensors.sizes[items[0].kind], list[Item]()
        data = np.empty(size * len(items), np.uint8).data  # a bytearray would be zeroed under Python's lock
        for item in items:
            if self._folder.read(item, data[len(whole) * size :][:size]):
                whole.append(item)
        return whole, data
