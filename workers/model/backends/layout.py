"""What a back end's kernels are given: where one step's tokens sit, in the flat batch and in the paged KV cache."""

import threading
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workers.engine.step import Span
from workers.model.transfer import upload

Ints = NDArray[np.int64]
WINDOWED = "windowed"  # in a layout's memo


class PageTables:
    """Each running sequence's pages, kept on every device, so that a step uploads only the new ones."""

    def __init__(self) -> None:
        self._tables: dict[torch.device, Tensor] = {}  # each [slots, pages] int32
        self._lock = threading.Lock()  # the stages of a sharded model run in threads

    @cached_property
    def windowed(self) -> "PageTables":
        """Those of the windowed layers' own pool."""
        return PageTables()

    def select(self, slots: Ints, owners: Ints, columns: Ints, pages: Ints, device: torch.device) -> Tensor:
        """The rows of `slots`, once each of `pages` is at its column of its owner's row. [slots, most pages]"""
        width = int(columns.max()) + 1
        with self._lock:
            table = self._at_least(int(slots.max()) + 1, width, device)
            cells, rows = _upload_together([owners * table.shape[1] + columns, slots], device, np.int64)
            table.view(-1).index_copy_(0, cells, upload(pages, device, np.int32))
            return table[:, :width].index_select(0, rows)

    def _at_least(self, slots: int, width: int, device: torch.device) -> Tensor:
        if (table := self._tables.get(device)) is None:
            table = torch.zeros(0, 0, dtype=torch.int32, device=device)
        if slots > table.shape[0] or width > table.shape[1]:
            more = [
                0 if have >= need else 2 * need - have for have, need in zip(table.shape, (slots, width), strict=True)
            ]
            table = self._tables[device] = F.pad(table, (0, more[1], 0, more[0]))
        return table


class ImageBlock(NamedTuple):
    """A run of an image's tokens that all see each other."""

    rows: range
    span: int  # its sequence's place in the step
    last: int  # its last token's position
    in_all_layers: bool  # or only in those with a window


class ImageRows(NamedTuple):
    """The images' tokens in a step. The tensors are on the host."""

    rows: Tensor  # [N] int64
    embeddings: Tensor  # [N, ...], as the vision tower gave them
    blocks: Sequence[ImageBlock]


@dataclass(frozen=True)
class BatchLayout:
    """A step's spans as tensors, built once a device and shared by its layers. T is tokens and S is sequences."""

    spans: Sequence[Span]
    page_size: int
    longest: int  # no sequence has more tokens in this step
    positions: Tensor  # [T] int64
    slots: Tensor  # [T] int64: page * page_size + offset, where each token's key and value are written
    query_starts: Tensor  # [S + 1] int32: sequence s owns rows query_starts[s] to query_starts[s + 1] - 1
    lengths: Tensor  # [S] int32: each sequence's length, this step's tokens included
    page_table: Tensor  # [S, most pages] int32; past a sequence's end it holds any page
    rows: Tensor  # [R] int64: the tokens whose logits are wanted
    tables: PageTables = field(default_factory=PageTables)
    wanted: Sequence[int] = ()  # the rows again, on the host
    memo: dict[Any, Any] = field(default_factory=dict)  # what a back end derives once and reuses in every layer
    # For a model with recurrent layers, as `Span.states` gives them:
    sources: Tensor | None = None  # [S] int32: the state slot that each sequence starts from
    saves: Tensor | None = None  # [T] int32: the slot for the state after each token, or 0 for none
    # For a step with images in it or before it, on the device of its inputs:
    images: ImageRows | None = None
    position_ids: Tensor | None = None  # the model's, if not [1, T] `positions`; [3, 1, T] only with `images`

    @classmethod
    def build(
        cls,
        spans: Sequence[Span],
        page_size: int,
        device: torch.device,
        tables: PageTables | None = None,
        rows: Sequence[int] | None = None,
        has_states: bool = False,
    ) -> "BatchLayout":
        """Without `rows`, every token's logits are wanted."""
        tables = tables or PageTables()
        starts, stops, first_pages = (_ints(map(attrgetter(name), spans)) for name in ("start", "stop", "first_page"))
        numbers = _ints([index if span.slot is None else span.slot for index, span in enumerate(spans)])
        own = [span.pages for span in spans]
        pages, page_counts, sizes = _ints(chain.from_iterable(own)), _ints(map(len, own)), stops - starts

        query_starts = np.concatenate([[0], sizes.cumsum()])
        positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1]).repeat(sizes)
        origins = page_counts.cumsum() - page_counts - first_pages  # where in `pages` each span's page 0 would be
        slots = pages[origins.repeat(sizes) + positions // page_size] * page_size + positions % page_size
        columns = np.arange(len(pages)) - origins.repeat(page_counts)

        rows = range(len(positions)) if rows is None else rows
        wide = _upload_together([positions, slots, _ints(rows)], device, np.int64)
        states = _states(spans, query_starts) if has_states else []
        narrow = _upload_together([query_starts, stops, *states], device, np.int32)
        table = tables.select(numbers, numbers.repeat(page_counts), columns, pages, device)
        tensors = wide[0], wide[1], narrow[0], narrow[1], table, wide[2]
        sources, saves = narrow[2:] or (None, None)
        return cls(spans, page_size, int(sizes.max()), *tensors, tables, rows, sources=sources, saves=saves)

    @property
    def model_positions(self) -> Tensor:
        return self.positions[None] if self.position_ids is None else self.position_ids

    @property
    def windowed(self) -> "BatchLayout":
        """The same step for the layers that have a window."""
        if not (WINDOWED in self.memo or (self.spans and self.spans[0].window_pages)):
            return self
        if WINDOWED not in self.memo:
            spans = [Span(each.start, each.stop, each.window_pages, each.slot, each.first_page) for each in self.spans]
            device, tables = self.slots.device, self.tables.windowed
            self.memo[WINDOWED] = BatchLayout.build(spans, self.page_size, device, tables, self.wanted)
        layout: BatchLayout = self.memo[WINDOWED]
        return layout

    def on(self, device: torch.device) -> "BatchLayout":
        """The same step on another device. It is built only when asked for, so no batch waits for a later stage."""
        if device == self.slots.device:
            return self
        if device not in self.memo:
            rest = self.tables, self.wanted, self.saves is not None
            self.memo[device] = BatchLayout.build(self.spans, self.page_size, device, *rest)
        layout: BatchLayout = self.memo[device]
        return layout


def _states(spans: Sequence[Span], query_starts: Ints) -> list[Ints]:
    sources, saves = [], [0] * query_starts[-1]
    for index, (span, first) in enumerate(zip(spans, query_starts.tolist(), strict=False)):
        source, own = span.states(index)
        sources.append(source)
        for length, slot in own:
            saves[first + length - 1 - span.start] = slot
    return [_ints(sources), _ints(saves)]


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def _upload_together(arrays: list[Ints], device: torch.device, dtype: type[np.generic]) -> Sequence[Tensor]:
    return upload(np.concatenate(arrays), device, dtype).split_with_sizes([len(each) for each in arrays])


class AttentionOptions(NamedTuple):
    """What a layer asks of attention, besides being causal."""

    scale: float
    window: int | None = None  # position p sees positions p - window + 1 to p
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value
    rank: int | None = None  # latent attention: a value is the first `rank` numbers of its key


class Attend(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: Tensor,
        layout: BatchLayout,
        options: AttentionOptions,
    ) -> Tensor:
        """Store this step's keys and values, then attend over each sequence's pages.

        query, and the result: [T, heads, head size]. key, value: [T, KV heads, head size]. Any may be strided.
        cache: [2, KV heads, pages, page size, head size], contiguous. The order within a page is the back end's
        own affair. Slots that a sequence has not written hold anything, NaN included.
        With no key and no value, an earlier layer has stored them in this cache.
        With a `rank`, there is never a value, the cache is [1, 1, ...], and the result is [T, heads, rank].
        """


class Forward(Protocol):
    def __call__(self, token_ids: Tensor, layout: BatchLayout, caches: Sequence[Tensor]) -> Tensor:
        """A whole forward pass. token_ids: [T]. Returns the logits of the layout's rows: [R, vocabulary]."""


class Capture(Protocol):
    """What a sharded model's hooks must tell a back end that is recording a forward pass."""

    def copy(self, tensor: Tensor, device: torch.device) -> Tensor: ...

    def move_to(self, device: torch.device) -> None: ...


capturing: ContextVar[Capture | None] = ContextVar("capturing", default=None)
