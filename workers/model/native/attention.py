"""Paged attention by the native kernel. It stores keys transposed, so no other back end can share its cache."""

from ctypes import byref
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.model.attention.layout import Layout, Options
from workers.model.native import abi
from workers.model.native.abi import FLOAT_FORMATS, pointer
from workers.model.native.build import library

SLOTS = 16  # as in kernels/attention.h; also the widest vector


def supports(head_size: int, page_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernel can serve a cache like this. Whether it can be built is `build.library`'s to say."""
    return device.type == "cpu" and dtype in FLOAT_FORMATS and head_size % SLOTS == 0 and page_size % SLOTS == 0


def attend(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, layout: Layout, options: Options) -> Tensor:
    tokens = Tokens.of(layout)
    count, heads, size = query.shape
    sinks = None if options.sinks is None else options.sinks.float().contiguous()
    attention = describe(cache, heads, tokens, options._replace(sinks=sinks))
    expected = (len(tokens.positions), cache.shape[1], cache.shape[4])
    if not key.shape == value.shape == (count, cache.shape[1], size) == expected:
        raise ValueError(f"query {query.shape}, key {key.shape} and value {value.shape} do not fit {expected}")
    if not (query.is_cpu and key.is_cpu and value.is_cpu):
        raise ValueError("queries, keys and values must be on the CPU")
    inputs = [tensor.float().contiguous() for tensor in (query, key, value)]
    out = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)
    library().baton_attend(
        byref(attention), byref(tokens.struct()), *map(pointer, inputs), pointer(out), torch.get_num_threads()
    )
    return out.to(query.dtype)


@dataclass(frozen=True)
class Tokens:
    """A layout as the kernels read it, checked so that they stay inside the page table."""

    positions: NDArray[np.int64]  # [T]
    owners: NDArray[np.int32]  # [T]: each token's row of the page table
    page_table: NDArray[np.int32]
    page_size: int
    pages_needed: int  # the least that a cache must have

    @classmethod
    def of(cls, layout: Layout) -> "Tokens":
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
        tokens: Tokens = layout.memo[cls]
        return tokens

    def select(self, rows: NDArray[np.int64]) -> "Tokens":
        return Tokens(self.positions[rows], self.owners[rows], self.page_table, self.page_size, self.pages_needed)

    def struct(self) -> abi.Batch:
        arrays = (array.ctypes.data for array in (self.positions, self.owners, self.page_table))
        return abi.Batch(*arrays, len(self.positions), self.page_table.shape[1], self.page_size)


def describe(cache: Tensor, heads: int, tokens: Tokens, options: Options) -> abi.Attention:
    """One layer's attention, checked. The result points into `cache` and `options.sinks`, which must be float32."""
    halves, kv_heads, pages, page_size, size = cache.shape
    if halves != 2 or not cache.is_contiguous() or not supports(size, page_size, cache.dtype, cache.device):
        raise ValueError(f"native attention cannot use a cache of {cache.dtype} {tuple(cache.shape)}")
    if page_size != tokens.page_size or pages < tokens.pages_needed:
        raise ValueError(f"the layout's pages do not fit a cache of {tuple(cache.shape)}")
    if heads % kv_heads or (
        options.sinks is not None and (options.sinks.shape != (heads,) or not options.sinks.is_cpu)
    ):
        raise ValueError(f"{heads} heads do not fit {kv_heads} KV heads, or the sinks")
    if options.window is not None and options.window < 1:
        raise ValueError("a window must hold at least one position")
    shape = (FLOAT_FORMATS[cache.dtype], pages * page_size, heads, kv_heads, size, options.window or 0)
    return abi.Attention(pointer(cache), pointer(options.sinks), *shape, options.scale, options.softcap or 0)
