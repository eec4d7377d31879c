"""LoRA's products in plain torch, which are also the interface of the other back ends'."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.backends import adapter_rows
from workers.model.backends.layout import BatchLayout
from workers.model.transfer import upload

MAX_ADAPTERS = 256  # in a worker at once, those that are being replaced included


class Target(NamedTuple):
    """A linear layer that adapters may update."""

    number: int
    inputs: int
    outputs: int
    device: torch.device
    dtype: torch.dtype
    of_logits: bool  # it is given only the rows that need logits, as a head is


class LowRank(NamedTuple):
    """One layer's update, which is scale * b @ a @ x."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class Placed(dict[int, LowRank]):
    """An adapter's updates on one device, by their targets' numbers, in the order that its back end keeps them in."""

    @property
    def nbytes(self) -> int:
        return sum(each.a.nbytes + each.b.nbytes for each in self.values())


class LowRankProducts:
    """The adapters' products on one device. An adapter is known for as long as what `place` returned is kept."""

    def __init__(self, device: torch.device, targets: int) -> None:
        self.device = device
        self._adapters = WeakValueDictionary[int, Placed]()

    def place(self, adapter: int, updates: Mapping[Target, LowRank]) -> Placed:
        placed = self._adapters[adapter] = Placed()
        for target, (a, b, scale) in updates.items():
            a, b = (each.to(self.device, target.dtype).contiguous() for each in (a, b))
            placed[target.number] = LowRank(a, b, scale)
        return placed

    def add(self, targets: Sequence[Target], x: Tensor, out: Tensor, layout: BatchLayout) -> None:
        """x is [rows, inputs], and `out` [rows, the targets' outputs side by side]. Both are contiguous."""
        for adapter, rows in self._groups(layout, targets[0].of_logits):
            placed = self._adapters[adapter]
            for target, part in zip(targets, out.split([each.outputs for each in targets], 1), strict=True):
                if update := placed.get(target.number):
                    low = F.linear(x.index_select(0, rows).to(update.a.dtype), update.a)
                    part.index_add_(0, rows, F.linear(low, update.b).to(out.dtype), alpha=update.scale)

    def _groups(self, layout: BatchLayout, of_logits: bool) -> list[tuple[int, Tensor]]:
        if (key := ("adapter groups", of_logits)) not in layout.memo:
            numbers = adapter_rows.numbers(layout, of_logits)
            used = sorted(set(numbers.tolist()) - {0})
            layout.memo[key] = [(each, upload(np.flatnonzero(numbers == each), self.device)) for each in used]
        groups: list[tuple[int, Tensor]] = layout.memo[key]
        return groups
