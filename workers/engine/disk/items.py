"""What goes to disk, and the way to its bytes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from workers.engine.kv_cache import Kind, KVCache

BATCH_BYTES = 8 << 20  # copied in one go


class Item(NamedTuple):
    """One page of every layer in a pool, or one snapshot of the recurrent states. It is one file."""

    kind: Kind
    digest: bytes


class Tensors(Protocol):
    """The runner's side of the pools. Only the engine's thread calls it."""

    sizes: dict[Kind, int]  # an item's bytes
    on_cpu: bool  # so that writing files takes cores from the steps

    def read(self, kind: Kind, pages: list[int]) -> Callable[[], memoryview]:
        """Copy pages out, ahead of any later step. Any thread may then wait for their bytes, one after another."""

    def write(self, kind: Kind, pages: list[int], data: memoryview) -> None:
        """Copy pages in, ahead of any later step."""


class Pools:
    """A cache's pools, by the kind of their items."""

    def __init__(self, cache: KVCache, tensors: Tensors) -> None:
        self.cache = cache
        self.tensors = tensors
        self.of = cache.pools

    def find(self, item: Item) -> int | None:
        return self.of[item.kind].find(item.digest)

    def batch_size(self, kind: Kind) -> int:
        return max(1, BATCH_BYTES // self.tensors.sizes[kind])
