"""Tensors in huge pages. A step reads every weight once, and in small pages it would miss the TLB every 4 KB."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
CACHE_LINE = 64


class Arena:
    """Cuts zeroed tensors from large regions, since one matrix is often smaller than a huge page.

    A region takes memory only where it is written, and is freed with the last of its tensors.
    """

    def __init__(self, region_bytes: int = 256 << 20) -> None:
        self._region_bytes = region_bytes
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = _region(max(size, self._region_bytes))
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken.view(dtype).view(*shape)


def _region(size: int) -> Tensor:
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    region = torch.frombuffer(memory, dtype=torch.uint8)
    return region[-region.data_ptr() % HUGE_PAGE :][:size]
