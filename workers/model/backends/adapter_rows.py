"""Which rows of a step belong to which LoRA adapter, and the step that is being computed on this thread."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from workers.model.backends.layout import BatchLayout, Ints
from workers.model.transfer import upload

TILE = 16  # the most rows in a tile; as in cpu/kernels/lora.h
TILES = "adapter tiles"  # in a layout's memo, with whether they are of the rows that need logits


class Updates(Protocol):
    def add(self, modules: Sequence[nn.Module], x: Tensor, out: Tensor, layout: BatchLayout) -> Tensor: ...


# A model's linear layers are called with nothing but their input, so this tells their hooks of the step.
adapting: ContextVar[tuple[Updates, BatchLayout] | None] = ContextVar("adapting", default=None)


def adapted(modules: Sequence[nn.Module], x: Tensor, out: Tensor) -> Tensor:
    """`out` has these layers' results for x, side by side. Each row gets its own adapter's updates, if it has one."""
    step = adapting.get()
    return out if step is None else step[0].add(modules, x, out, step[1])


def numbers(layout: BatchLayout, of_logits: bool = False) -> Ints:
    """Each token's adapter, or each of the layout's `rows`'."""
    spans = layout.spans
    each = np.repeat([span.adapter for span in spans], [span.stop - span.start for span in spans])
    return each[list(layout.wanted)] if of_logits else each


def cut_tiles(adapters: Ints) -> Ints:
    """Rows that share an adapter, so that its weights are read once for them all.

    The result is [tiles, 1 + TILE]: the adapter, and then its rows, padded with -1. The base's rows are in no tile.
    """
    rows = np.argsort(adapters, kind="stable")[len(adapters) - np.count_nonzero(adapters) :]
    own = adapters[rows]
    places = (np.arange(len(rows)) - own.searchsorted(own)) % TILE
    firsts = places == 0
    result = np.full((np.count_nonzero(firsts), 1 + TILE), -1, np.int64)
    result[:, 0] = own[firsts]
    result[firsts.cumsum() - 1, 1 + places] = rows
    return result


def most_tiles(rows: int, sequences: int) -> int:
    return min(rows, sequences + rows // TILE)


def tiles(layout: BatchLayout, of_logits: bool) -> Tensor:
    """`cut_tiles` on the layout's device. A graph's are padded with tiles of adapter 0."""
    if (TILES, of_logits) not in layout.memo:
        layout.memo[TILES, of_logits] = upload(cut_tiles(numbers(layout, of_logits)), layout.slots.device)
    found: Tensor = layout.memo[TILES, of_logits]
    return found
