"""LoRA's products in C, for one layer and for the native step. `kernels/lora.h` describes the weights' order."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int64

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.backends import adapter_rows
from workers.model.backends.cpu import abi
from workers.model.backends.cpu.abi import FLOAT_FORMATS, pointer
from workers.model.backends.cpu.build import library
from workers.model.backends.cpu.memory import CACHE_LINE, Arena
from workers.model.backends.layout import BatchLayout, Ints
from workers.model.backends.plain.lora import MAX_ADAPTERS, LowRank, LowRankProducts, Placed, Target


class NativeLowRankProducts(LowRankProducts):
    """Weights are kept in the model's type, and all arithmetic is float32."""

    def __init__(self, device: torch.device, targets: int) -> None:
        super().__init__(device, targets)
        self._kernels = library()
        self._lanes: int = self._kernels.baton_panel() // 2
        self._targets = targets
        self._table = (abi.CLowRank * targets * (1 + MAX_ADAPTERS))()
        self._rank = self._lanes
        self._scratch = threading.local()  # the stages of a sharded model run in threads

    def place(self, adapter: int, updates: Mapping[Target, LowRank]) -> Placed:
        arranged = Placed()
        for target, (a, b, scale) in sorted(updates.items(), key=lambda each: each[0].number):
            a, b = a.to(target.dtype), b.to(target.dtype)
            if target.dtype == torch.float32 and all(torch.equal(each.bfloat16().float(), each) for each in (a, b)):
                a, b = a.bfloat16(), b.bfloat16()  # which halves the reads, and changes no result
            arranged[target.number] = LowRank(_in_strips(a, self._lanes), _in_strips(b, 4 * self._lanes), scale)
        arena, placed = Arena(arranged.nbytes + 2 * CACHE_LINE * len(arranged)), Placed()
        row = (abi.CLowRank * self._targets)()
        for number, update in arranged.items():
            a, b = (arena.zeros(each.shape, each.dtype).copy_(each) for each in update[:2])
            placed[number] = LowRank(a, b, update.scale)
            row[number] = abi.CLowRank(pointer(a), pointer(b), b.shape[1], FLOAT_FORMATS[a.dtype], update.scale)
            self._rank = max(self._rank, len(a) * self._lanes)
        self._table[adapter] = row
        return placed

    def add(self, targets: Sequence[Target], x: Tensor, out: Tensor, layout: BatchLayout) -> None:
        (target,) = targets  # only a GPU merges layers
        lora = self.struct(adapter_rows.tiles(layout, target.of_logits).numpy())
        sizes, x, wide = abi.CMatrix(inputs=target.inputs, outputs=target.outputs), x.float(), out.float()
        arguments = byref(lora), byref(sizes), byref(c_int64(target.number)), pointer(x), pointer(wide)
        self._kernels.baton_lora(*arguments, torch.get_num_threads())
        out.copy_(wide)

    def struct(self, tiles: Ints) -> abi.CLora:
        """It is good while the caller keeps `tiles`, and until this thread asks for one with more of them."""
        size = 3 * len(tiles) * adapter_rows.TILE * self._rank
        if len(getattr(self._scratch, "low", ())) < max(size, 1):
            self._scratch.low = torch.empty(max(size, 1), dtype=torch.float32, device="cpu")
        addresses = tiles.ctypes.data, ctypes.addressof(self._table), pointer(self._scratch.low)
        return abi.CLora(*addresses, len(tiles), self._targets, self._rank)


def _in_strips(matrix: Tensor, width: int) -> Tensor:
    """[outputs, inputs] -> [strips, inputs, width], padded with zeros."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % width)).view(-1, width, matrix.shape[1]).mT
