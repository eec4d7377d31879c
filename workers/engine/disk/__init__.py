"""The prefix cache on disk (--kv-dir): `folder` has the files, `saving` writes them and `loading` reads them back.

Only the engine's thread touches the pools, between steps and for a bounded time. Other threads do the disk's part.
"""

import threading
from collections.abc import Callable

from workers.engine.disk.folder import Folder
from workers.engine.disk.items import Pools, Tensors
from workers.engine.disk.loading import Loader
from workers.engine.disk.saving import Saver
from workers.engine.kv_cache import KVCache
from workers.engine.sequence import Sequence

LOADING_SHARE = 0.5  # of the last step's time: how long loading may put off the next


class DiskCache:
    """A `KVCache`'s second tier. A sequence never adopts from it: pages are loaded into the pools, and found there."""

    def __init__(self, cache: KVCache, tensors: Tensors, folder: Folder, wake: Callable[[], None]) -> None:
        """Other threads call `wake` when the engine's has something to do."""
        pools = Pools(cache, tensors)
        self.tensors = tensors
        self.folder = folder
        self.saver = Saver(pools, folder, wake)
        self.loader = Loader(pools, folder, wake, self.saver.rescue)
        self._cache = cache
        self._flushes: list[threading.Event] = []
        cache.outlive()

    @property
    def busy(self) -> bool:
        return self.loader.busy or self.saver.busy

    def is_loading(self, sequence: Sequence) -> bool:
        """Whether a running sequence should wait for pages. Asked before each chunk of a prompt."""
        self.saver.follow(sequence)
        return self.loader.is_loading(sequence)

    def flush(self, flushed: threading.Event) -> None:
        self.saver.hurry = True
        self._flushes.append(flushed)

    def take_turn(self, running: list[Sequence], step_seconds: float | None) -> None:
        """After every step, and with None while there is none to run."""
        self.saver.note(running)
        self.loader.work(running, LOADING_SHARE * (step_seconds or 0))
        if step_seconds is not None or not self.loader.busy:
            self.saver.work(step_seconds)
        while self._flushes and not self.saver.busy:
            self._flushes.pop().set()

    def stats(self) -> dict[str, int]:
        return {
            "kv_dir_loaded_tokens": self.loader.pages * self._cache.page_size,
            "kv_dir_written_bytes": self.folder.written,
            "kv_dir_used_bytes": self.folder.used,
            "kv_dir_errors": self.folder.errors,
        }
