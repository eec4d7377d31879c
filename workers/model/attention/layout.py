"""Where one step's tokens sit: in the flat batch, and in the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from workers.model.transfer import upload


class Span(NamedTuple):
    """Positions `start` to `stop - 1` of one sequence. Position p lives in `pages[p // page_size]`."""

    start: int
    stop: int
    pages: Sequence[int]  # those wholly behind a sliding window may be stale, and must not be read


@dataclass(frozen=True)
class Layout:
    """Built once a step for each device, and shared by its layers. T is tokens and S is sequences."""

    spans: Sequence[Span]
    page_size: int
    positions: Tensor  # [T] int64
    slots: Tensor  # [T] int64: page * page_size + offset, where each token's key and value are written
    query_starts: Tensor  # [S + 1] int32: sequence s owns rows query_starts[s] to query_starts[s + 1] - 1
    lengths: Tensor  # [S] int32: each sequence's length, this step's tokens included
    page_table: Tensor  # [S, most pages] int32, padded with 0
    memo: dict[Any, Any] = field(default_factory=dict)  # what a back end derives once and reuses in every layer

    @classmethod
    def build(cls, spans: Sequence[Span], page_size: int, device: torch.device) -> "Layout":
        table = np.zeros((len(spans), max(len(span.pages) for span in spans)), dtype=np.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages
        counts = [span.stop - span.start for span in spans]
        positions = np.concatenate([np.arange(span.start, span.stop, dtype=np.int64) for span in spans])
        owners = np.repeat(np.arange(len(spans)), counts)
        slots = table[owners, positions // page_size].astype(np.int64) * page_size + positions % page_size
        query_starts = np.cumsum([0, *counts], dtype=np.int32)
        lengths = np.array([span.stop for span in spans], dtype=np.int32)
        tensors = [upload(array, device) for array in (positions, slots, query_starts, lengths, table)]
        return cls(spans, page_size, *tensors)  # type: ignore[arg-type]


class Options(NamedTuple):
    """What a layer asks of attention, besides being causal."""

    scale: float
    window: int | None = None  # position p sees positions p - window + 1 to p
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, layout: Layout, options: Options
    ) -> Tensor:
        """Store this step's keys and values, then attend over each sequence's pages.

        query, and the result: [T, heads, head size]. key, value: [T, KV heads, head size]. Any may be strided.
        cache: [2, KV heads, pages, page size, head size], contiguous. The order within a page is the back end's
        own affair. Slots that a sequence has not written hold anything, NaN included.
        """
