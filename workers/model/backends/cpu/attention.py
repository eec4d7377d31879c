"""Paged attention by the native kernel. It stores keys transposed, so no other back end can share its cache."""

from ctypes import byref
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.model.backends.cpu import abi
from workers.model.backends.cpu.abi import FLOAT_FORMATS, pointer
from workers.model.backends.cpu.build import library
from workers.model.backends.layout import AttentionOptions, BatchLayout
from workers.model.cache import head_size

SLOTS = 16  # as in kernels/attention.h; also the widest vector
FORMATS = FLOAT_FORMATS | {torch.int8: abi.Format.INT8}


def supports(size: int, page_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernel can serve a cache like this. Whether it can be built is `build.library`'s to say."""
    return device.type == "cpu" and dtype in FORMATS and size % SLOTS == 0 and page_size % SLOTS == 0


def attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    layout: BatchLayout,
    options: AttentionOptions,
) -> Tensor:
    tokens = NativeLayout.of(layout)
    count, heads, size = query.shape
    sinks = None if options.sinks is None else options.sinks.float().contiguous()
    attention = describe(cache, heads, tokens, options._replace(sinks=sinks))
    expected = (len(tokens.positions), attention.kv_heads, attention.head_size)
    given = [each for each in (key, value) if each is not None]
    if options.rank and value is not None:
        raise ValueError("a latent is given as a key, with no value")
    if (count, cache.shape[1], size) != expected or [each.shape for each in given] not in ([], [expected] * len(cache)):
        raise ValueError(f"query {query.shape}, key and value {[each.shape for each in given]} do not fit {expected}")
    if not all(each.is_cpu for each in (query, *given)):
        raise ValueError("queries, keys and values must be on the CPU")
    inputs = [None if each is None else each.float().contiguous() for each in (query, key, value)]
    out = query.new_empty((count, heads, options.rank or size), dtype=torch.float32)
    library().baton_attend(
        byref(attention), byref(tokens.struct()), *map(pointer, inputs), pointer(out), torch.get_num_threads()
    )
    return out.to(query.dtype)


@dataclass(frozen=True)
class NativeLayout:
    """A layout as the kernels read it, checked so that they stay inside the page table."""

    positions: NDArray[np.int64]  # [T]
    owners: NDArray[np.int32]  # [T]: each token's row of the page table
    page_table: NDArray[np.int32]
    page_size: int
    pages_needed: int  # the least that a cache must have

    @classmethod
    def of(cls, layout: BatchLayout) -> "NativeLayout":
        if cls not in layout.memo:
            positions = np.ascontiguousarray(layout.positions.numpy(), dtype=np.int64)
            table = np.ascontiguousarray(layout.page_table.numpy(), dtype=np.int32)
            owners = np.repeat(np.arange(len(table), dtype=np.int32), np.diff(layout.query_starts.numpy()))
            if (
                positions.shape != owners.shape
                or not 0 <= positions.min() <= positions.max() < table[0].size * layout.page_size
            ):
                raise ValueError("the layout has positions outside its page table")
            if table.min() < 0:
                raise ValueError("the layout has a negative page")
            layout.memo[cls] = cls(positions, owners, table, layout.page_size, int(table.max()) + 1)
        tokens: NativeLayout = layout.memo[cls]
        return tokens

    def select(self, rows: NDArray[np.int64]) -> "NativeLayout":
        return NativeLayout(self.positions[rows], self.owners[rows], self.page_table, self.page_size, self.pages_needed)

    def struct(self) -> abi.CBatch:
        arrays = (array.ctypes.data for array in (self.positions, self.owners, self.page_table))
        return abi.CBatch(*arrays, len(self.positions), self.page_table.shape[1], self.page_size)


def describe(cache: Tensor, heads: int, tokens: NativeLayout, options: AttentionOptions) -> abi.CAttention:
    """One layer's attention, checked. The result points into `cache` and `options.sinks`, which must be float32."""
    halves, kv_heads, pages, page_size, _ = cache.shape
    size, rank = head_size(cache, options.rank), options.rank or 0
    if rank % SLOTS or not 0 <= rank <= size:
        raise ValueError(f"native attention cannot use a rank of {rank} in latents of {size}")
    if (
        halves != (1 if rank else 2)
        or not cache.is_contiguous()
        or not supports(size, page_size, cache.dtype, cache.device)
    ):
        raise ValueError(f"native attention cannot use a cache of {cache.dtype} {tuple(cache.shape)}")
    if page_size != tokens.page_size or pages < tokens.pages_needed:
        raise ValueError(f"the layout's pages do not fit a cache of {tuple(cache.shape)}")
    if heads % kv_heads or (
        options.sinks is not None and (options.sinks.shape != (heads,) or not options.sinks.is_cpu)
    ):
        raise ValueError(f"{heads} heads do not fit {kv_heads} KV heads, or the sinks")
    if options.window is not None and options.window < 1:
        raise ValueError("a window must hold at least one position")
    shape = (FORMATS[cache.dtype], pages * page_size, heads, kv_heads, size, options.window or 0, rank)
    return abi.CAttention(pointer(cache), pointer(options.sinks), *shape, options.scale, options.softcap or 0)
