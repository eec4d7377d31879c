"""Steps as CUDA graphs: one launch for each device instead of hundreds.

A graph replays fixed kernels on fixed buffers. So a step is copied into those buffers, and padded to one of a few
sizes with tokens that belong to no sequence and sequences that have no tokens.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workers.common.logs import NO_USER_TEXT
from workers.common.ranks import Ranks
from workers.engine.kv_cache import PAGE_SIZE, SPARE_PAGE
from workers.model.backends.adapter_rows import TILE, TILES, most_tiles, tiles
from workers.model.backends.layout import WINDOWED, BatchLayout, Forward, capturing
from workers.model.backends.plain.backend import StepSize
from workers.model.probe import describe

log = logging.getLogger("baton")

DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)
# A larger step keeps the device busy for longer than its launches take, and padding would cost more than it saves.
MIXED_SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


class Bucket(NamedTuple):
    """The most that one graph takes."""

    mixed: bool  # whether a sequence may have several tokens; so decode graphs sort first
    tokens: int
    sequences: int  # and rows of logits

    def tiles(self, of_logits: bool) -> int:
        """The most that its rows make, when they are grouped by adapter."""
        return most_tiles(self.sequences if of_logits else self.tokens, self.sequences)

    def __str__(self) -> str:
        return f"{self.tokens} {'mixed tokens' if self.mixed else 'rows'}"


def buckets(rows: int, tokens: int) -> list[Bucket]:
    """For steps of up to so many rows of logits, and so many tokens."""
    decode = {min(size, rows) for size in DECODE_SIZES}
    mixed = {min(size, max(tokens, rows)) for size in MIXED_SIZES}
    return sorted(
        [*(Bucket(False, size, size) for size in decode), *(Bucket(True, size, min(size, rows)) for size in mixed)]
    )


class Graphs:
    """Wraps a forward pass. The steps that suit no graph go to it as they are."""

    def __init__(
        self,
        forward: Forward,
        caches: Sequence[Tensor],
        devices: Sequence[torch.device],
        wanted: list[Bucket],
        limits: StepSize,
        ranks: Ranks | None = None,
    ) -> None:
        """`devices` are all that the model runs on, that of its inputs first."""
        ranks = ranks or Ranks()
        self._forward = forward
        self._lock = threading.Lock()  # the stages of a sharded model run in threads
        most = Bucket(True, max(each.tokens for each in wanted), max(each.sequences for each in wanted))
        self._ids = torch.zeros(most.tokens, dtype=torch.int64, device=devices[0])
        self._buffers = {device: _blank_layout(most, limits.context, device) for device in devices}
        self._windowed = {device: _blank_layout(most, limits.context, device) for device in devices if limits.two_pools}
        self._tiles = {
            (device, of_logits): torch.zeros(most.tiles(of_logits), 1 + TILE, dtype=torch.int64, device=device)
            for device in devices
            for of_logits in (False, True)
            if limits.adapters
        }
        self._logits: Tensor | None = None

        def run(bucket: Bucket) -> None:
            layout, *others = (_cut(each, bucket) for each in self._buffers.values())
            for each in (layout, *others) if self._windowed else ():
                each.memo[WINDOWED] = _cut(self._windowed[each.slots.device], bucket)
            layout.memo.update({each.slots.device: each for each in others})
            for (device, of_logits), buffer in self._tiles.items():
                layout.on(device).memo[TILES, of_logits] = buffer[: bucket.tiles(of_logits)]
            logits = forward(self._ids[: bucket.tokens], layout, caches)
            with ranks.together("the graphs' logits"):
                if self._logits is None:  # in the first, uncaptured run; all graphs then write here
                    self._logits = logits.new_empty(most.sequences, logits.shape[1])
            self._logits[: bucket.sequences].copy_(logits)

        capturer, replays = Capturer(devices), {}
        self.failures: dict[Bucket, str] = {}  # such steps take a larger graph, or none
        for bucket in sorted(wanted, key=lambda each: -each.tokens):  # the rest fit in what the largest leaves
            fault = None
            try:
                replays[bucket] = capturer.capture(partial(run, bucket))
            except Exception as error:
                log.debug("Capturing %s failed", bucket, exc_info=True, extra=NO_USER_TEXT)
                fault = describe(error)
            if fault := ranks.first_fault(f"the graph of {bucket}", fault):  # all must pad a step to the same size
                self.failures[bucket] = fault
                replays.pop(bucket, None)
        self.replays = dict(sorted(replays.items()))

    def __call__(self, token_ids: Tensor, layout: BatchLayout, caches: Sequence[Tensor]) -> Tensor:
        """The result is good until the next call's work begins on the device."""
        tokens, sequences, rows = len(token_ids), len(layout.spans), len(layout.rows)
        fitting = (each for each in self.replays if each.tokens >= tokens and each.sequences >= max(sequences, rows))
        bucket = next((each for each in fitting if each.mixed or tokens == sequences), None)
        if bucket is None or layout.images:
            return self._forward(token_ids, layout, caches)
        with self._lock:
            self._ids[:tokens] = token_ids
            for device, buffers in self._buffers.items():
                _fill(buffers, layout.on(device), bucket)
            for device, buffers in self._windowed.items():
                _fill(buffers, layout.on(device).windowed, bucket)
            for (device, of_logits), buffer in self._tiles.items():
                own = tiles(layout.on(device), of_logits)
                buffer[: len(own)] = own
                buffer[len(own) : bucket.tiles(of_logits)].zero_()
            self.replays[bucket]()
            assert self._logits is not None
            # Another stage's thread may replay before this one has queued its sampling.
            return self._logits[:rows].clone() if len(self._buffers) > 1 else self._logits[:rows]


def _blank_layout(most: Bucket, context: int, device: torch.device) -> BatchLayout:
    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    positions, slots, rows = (zeros(size, dtype=torch.int64) for size in (most.tokens, most.tokens, most.sequences))
    table = zeros(most.sequences, -(-context // PAGE_SIZE))
    starts, lengths, sources = zeros(most.sequences + 1), zeros(most.sequences), zeros(most.sequences)
    return BatchLayout(
        (), PAGE_SIZE, 1, positions, slots, starts, lengths, table, rows, sources=sources, saves=zeros(most.tokens)
    )


def _cut(buffers: BatchLayout, bucket: Bucket) -> BatchLayout:
    """Views of the buffers, with a new memo: what kernels derive from them must be in the graph too."""
    _, tokens, sequences = bucket
    by_token = {name: getattr(buffers, name)[:tokens] for name in ("positions", "slots", "saves")}
    by_sequence = {name: getattr(buffers, name)[:sequences] for name in ("lengths", "page_table", "rows", "sources")}
    starts, longest = buffers.query_starts[: sequences + 1], tokens if bucket.mixed else 1
    return replace(buffers, **by_token, **by_sequence, query_starts=starts, longest=longest, memo={})


def _fill(buffers: BatchLayout, layout: BatchLayout, bucket: Bucket) -> None:
    tokens, (sequences, pages), rows = len(layout.slots), layout.page_table.shape, len(layout.rows)
    # Only the model reads these. The kernels go by the lengths.
    buffers.positions[:tokens] = layout.positions if layout.position_ids is None else layout.position_ids[0]
    buffers.slots[:tokens] = layout.slots
    buffers.query_starts[: sequences + 1] = layout.query_starts
    buffers.lengths[:sequences] = layout.lengths
    buffers.page_table[:sequences, :pages] = layout.page_table
    buffers.rows[:rows] = layout.rows
    if layout.sources is not None and layout.saves is not None:
        assert buffers.sources is not None and buffers.saves is not None
        buffers.sources[:sequences] = layout.sources
        buffers.saves[:tokens] = layout.saves
    # The rest holds what earlier steps left, which is harmless but for these.
    if tokens < bucket.tokens:
        buffers.slots[tokens : bucket.tokens].fill_(SPARE_PAGE * PAGE_SIZE)
    if sequences < bucket.sequences:
        buffers.query_starts[sequences + 1 : bucket.sequences + 1].fill_(tokens)
    if rows < bucket.sequences:
        buffers.rows[rows : bucket.sequences].zero_()


class Capturer:
    """Captures a forward pass as a graph for each run of work on one device, with the copies between them."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._streams = {device: torch.cuda.Stream(device) for device in devices}
        self._pools = {device: torch.cuda.graph_pool_handle() for device in devices}  # one's graphs never run at once
        self._pieces: list[Callable[[], object]] = []
        self._open: tuple[torch.device, torch.cuda.CUDAGraph] | None = None

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        first = next(iter(self._streams))
        with ExitStack() as stack:
            for device, stream in self._streams.items():
                stream.wait_stream(torch.cuda.current_stream(device))
                stack.enter_context(torch.cuda.stream(stream))
            stack.enter_context(torch.cuda.device(first))
            self._rehearse(run)
            pieces = self._pieces = []
            stack.callback(capturing.reset, capturing.set(self))
            try:
                try:
                    self.move_to(first)
                    run()
                finally:
                    self._close()
            except Exception:
                self._pools = {device: torch.cuda.graph_pool_handle() for device in self._pools}  # it may be stuck
                raise

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay

    def copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A copy to another device, which no graph can hold. `move_to` must follow."""
        self._close()
        moved = torch.empty_like(tensor, device=device)
        self._pieces.append(partial(moved.copy_, tensor))
        return moved

    def move_to(self, device: torch.device) -> None:
        """What follows runs on this device."""
        if self._open is None or self._open[0] != device:
            self._close()
            torch.cuda.set_device(device)
            graph = torch.cuda.CUDAGraph()
            # By default another thread's call could spoil the capture, and NCCL's watchdog keeps querying events.
            graph.capture_begin(pool=self._pools[device], capture_error_mode="thread_local")
            self._open = device, graph

    def _close(self) -> None:
        if self._open:
            (device, graph), self._open = self._open, None
            torch.cuda.set_device(device)
            graph.capture_end()
            self._pieces.append(lambda: graph.replay())

    def _rehearse(self, run: Callable[[], None]) -> None:
        """A plain run on the capturing streams, where libraries set up their workspaces and Triton compiles.

        A model that waits for the device raises here, as it must: once capturing, transformers would instead copy an
        expert for each token.
        """
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            for stream in self._streams.values():
                stream.synchronize()
            torch.cuda.empty_cache()  # no step could use what is cached for these streams
