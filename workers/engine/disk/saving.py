"""Writes cached pages to disk in the background.

A page waits in its pool, which costs nothing, until the engine is idle or its steps have earned the time to copy it.
Only a page that is about to be overwritten, or a flush, goes ahead of that pace.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

from workers.engine.disk.folder import Folder
from workers.engine.disk.items import Item, Pools
from workers.engine.kv_cache import Kind
from workers.engine.sequence import Sequence
from workers.engine.step import is_out_of_memory

SHARE = 0.02  # of the steps' time. On a CPU the writer's own time counts too
MOST_CREDIT = 0.05  # seconds, so that a long quiet spell earns no burst
MOST_QUEUED = 256 << 20  # bytes on their way to the disk
MOST_CHECKED = 256  # files in one job


@dataclass(eq=False)
class Unsaved:
    """An item that is in its pool, and perhaps not on disk."""

    item: Item
    page: int
    stamp: int
    on_disk: bool | None = None  # None until the writer has looked


@dataclass
class Progress:
    """How far a running sequence's pages have been noted."""

    stamp: int  # when it began to run
    pages: int = 0


class Saver:
    """The engine's thread calls the public methods, and one thread of its own writes."""

    def __init__(self, pools: Pools, folder: Folder, wake: Callable[[], None]) -> None:
        self.hurry = False  # the worker is leaving
        self._pools = pools
        self._folder = folder
        self._wake = wake
        self._writer = ThreadPoolExecutor(1, "kv-write")
        self._jobs: deque[tuple[Future[float], int]] = deque()  # with the bytes that each holds
        self._progress: dict[Sequence, Progress] = {}
        self._unsaved: dict[Kind, OrderedDict[int, Unsaved]] = {kind: OrderedDict() for kind in pools.of}  # by page
        self._unchecked: deque[Unsaved] = deque()
        self._evicted: list[Unsaved] = []
        self._credit = 0.0  # seconds
        self._byte_seconds = 1e-9  # what the writer has lately taken from the steps
        for kind, pool in pools.of.items():
            pool.on_allocate = partial(self._on_allocate, kind)
        self._submit(lambda: folder.write([]))  # the limit may be lower than it was

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._unchecked or any(self._unsaved.values()))

    def follow(self, sequence: Sequence) -> None:
        """It is about to run, and may end in its first step."""
        if sequence not in self._progress:
            self._progress[sequence] = Progress(time.time_ns())

    def note(self, running: list[Sequence]) -> None:
        """Find what sequences have computed or adopted since the last call. Using a page keeps its file young."""
        cache, present = self._pools.cache, set(running)
        for sequence, progress in list(self._progress.items()):
            if ended := sequence not in present:
                del self._progress[sequence]
            pages = len(sequence.hashes) if ended else sequence.computed // cache.page_size
            if ended or pages > progress.pages:
                for kind, index in cache.worth_saving(sequence, range(progress.pages, pages), ended or self.hurry):
                    # A prefix's end is evicted before its start, without which it is of no use.
                    self._add(Item(kind, sequence.hashes[index]), progress.stamp - 1000 * index)
                progress.pages = pages

    def work(self, step_seconds: float | None) -> None:
        """Do what a step of this length has earned. With None there is no step to hold up, so do one batch."""
        while self._jobs and self._jobs[0][0].done():
            job, size = self._jobs.popleft()
            self._credit -= (seconds := job.result() * self._pools.tensors.on_cpu)
            if size:
                self._byte_seconds = (self._byte_seconds + seconds / size) / 2
        if step_seconds is None:
            self._credit = 0
            if self._advance(math.inf):
                self._wake()
            return
        self._credit = min(self._credit, MOST_CREDIT) + SHARE * step_seconds
        while (left := math.inf if self.hurry else self._credit - self._queued * self._byte_seconds) > 0:
            began = time.perf_counter()
            if not self._advance(left):
                return
            self._credit -= time.perf_counter() - began

    def rescue(self) -> None:
        """Copy the unsaved pages that have been allocated again. Call this before anything writes to those."""
        evicted, self._evicted = self._evicted, []
        for kind in self._unsaved if evicted else ():
            own, size = [each for each in evicted if each.item.kind == kind], self._pools.batch_size(kind)
            for start in range(0, len(own), size):
                if self._queued >= MOST_QUEUED:
                    self._folder.warn("%s is too slow to take every cached prefix.", self._folder.path)
                    return
                self._copy(own[start : start + size])

    def _add(self, item: Item, stamp: int) -> None:
        if (page := self._pools.find(item)) is None:
            return
        unsaved = self._unsaved[item.kind]
        if (known := unsaved.get(page)) and not known.on_disk:
            known.stamp = max(known.stamp, stamp)
        else:
            unsaved[page] = Unsaved(item, page, stamp)
            self._unchecked.append(unsaved[page])

    def _on_allocate(self, kind: Kind, page: int) -> None:
        if (lost := self._unsaved[kind].pop(page, None)) and not lost.on_disk:
            self._evicted.append(lost)

    def _advance(self, seconds: float) -> bool:
        """Hand the writer one batch to look for, and one to write in about so long. False if there is neither."""
        checked = [self._unchecked.popleft() for _ in range(min(len(self._unchecked), MOST_CHECKED))]
        if checked:
            self._submit(partial(self._check, checked))
        for kind in reversed(self._unsaved):  # the smaller pools first
            unsaved, batch = self._unsaved[kind], list[Unsaved]()
            cost = self._pools.tensors.sizes[kind] * self._byte_seconds
            for each in list(islice(unsaved.values(), MOST_CHECKED)) if self._queued < MOST_QUEUED else ():
                if each.on_disk is None or len(batch) == self._pools.batch_size(kind) or len(batch) * cost > seconds:
                    break
                del unsaved[each.page]
                checked.append(each)
                if not each.on_disk:
                    batch.append(each)
            if batch:
                self._copy(batch)
                break
        return bool(checked)

    @property
    def _queued(self) -> int:
        return sum(size for _, size in self._jobs)

    def _copy(self, batch: list[Unsaved]) -> None:
        kind, tensors = batch[0].item.kind, self._pools.tensors
        try:
            wait = tensors.read(kind, [each.page for each in batch])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._folder.warn("There was no memory to copy cached prefixes to --kv-dir.")
            return
        self._submit(partial(self._write, batch, wait), len(batch) * tensors.sizes[kind])

    def _submit(self, job: Callable[[], None], size: int = 0) -> None:
        def timed() -> float:
            began = time.thread_time()
            job()
            return time.thread_time() - began

        self._jobs.append((future := self._writer.submit(timed), size))
        future.add_done_callback(lambda _: self._wake())

    # On the writer's thread

    def _check(self, batch: list[Unsaved]) -> None:
        for each in batch:
            each.on_disk = self._folder.touch(each.item, each.stamp)

    def _write(self, batch: list[Unsaved], wait: Callable[[], memoryview]) -> None:
        size = len(data := wait()) // len(batch)
        self._folder.write([(each.item, each.stamp, data[at * size :][:size]) for at, each in enumerate(batch)])
