"""LoRA's products in Triton: two launches for a layer, or for several whose products are merged."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from workers.model.backends import adapter_rows
from workers.model.backends.cuda.kernels import lora as kernels
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.lora import MAX_ADAPTERS, LowRank, LowRankProducts, Placed, Target
from workers.model.transfer import upload

RANKS = 16  # the least that `tl.dot` takes. Each rank is padded with zeros to a multiple of it
DEPTH = COLUMNS = 128
MOST_SPLITS = 8
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class TritonLowRankProducts(LowRankProducts):
    """A graph of these launches serves any later adapter whose rank is no larger than one that it knew."""

    def __init__(self, device: torch.device, targets: int) -> None:
        super().__init__(device, targets)
        self._table = torch.zeros(1 + MAX_ADAPTERS, targets, 4, dtype=torch.int64, device=device)
        self._sites: dict[tuple[Target, ...], Tensor] = {}
        self._rank = RANKS

    def place(self, adapter: int, updates: Mapping[Target, LowRank]) -> Placed:
        padded = {
            target: LowRank(F.pad(a, (0, 0, 0, -len(a) % RANKS)), F.pad(b, (0, -len(a) % RANKS)), scale)
            for target, (a, b, scale) in updates.items()
        }
        placed, row = super().place(adapter, padded), np.zeros(self._table.shape[1:], np.int64)
        for number, (a, b, scale) in placed.items():
            row[number] = a.data_ptr(), b.data_ptr(), len(a), np.float32(scale).view(np.int32)
            self._rank = max(self._rank, len(a))
        self._table[adapter] = upload(row, self.device)
        return placed

    def add(self, targets: Sequence[Target], x: Tensor, out: Tensor, layout: BatchLayout) -> None:
        first, rank = targets[0], self._rank
        if not len(tiles := adapter_rows.tiles(layout, first.of_logits)):
            return
        splits = min(MOST_SPLITS, -(-first.inputs // DEPTH))
        low = x.new_empty(len(x), len(targets), splits, rank, dtype=torch.float32)
        shared = tiles, self._table, self._site(tuple(targets)), low
        sizes = {"TARGETS": self._table.shape[1], "LAYERS": len(targets), "RANK": rank, "STORED": TYPES[first.dtype]}
        sizes |= {"SPLITS": splits, "ROWS": adapter_rows.TILE, "RANKS": RANKS}
        columns = -(-max(each.outputs for each in targets) // COLUMNS)
        with torch.cuda.device_of(x):
            grid = len(tiles), len(targets) * splits, rank // RANKS
            kernels.shrink[grid](x, *shared, INPUTS=first.inputs, DEPTH=DEPTH, **sizes)
            grid = len(tiles), len(targets), columns
            kernels.add_updates[grid](out, *shared, WIDTH=out.shape[1], COLUMNS=COLUMNS, **sizes)

    def _site(self, targets: tuple[Target, ...]) -> Tensor:
        if targets not in self._sites:  # which a graph's rehearsal sees to
            starts = accumulate((each.outputs for each in targets), initial=0)
            rows = [(each.number, start, each.outputs) for each, start in zip(targets, starts, strict=False)]
            self._sites[targets] = upload(rows, self.device, np.int32)
        return self._sites[targets]
