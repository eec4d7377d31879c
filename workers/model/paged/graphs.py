"""Decode steps as CUDA graphs: one launch instead of a thousand.

A graph replays fixed kernels on fixed buffers, so a step is padded to one of a few sizes and copied into those
buffers. Each token gets a row of its own, as if it were a sequence, which lets the same graphs check guessed tokens.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from workers.engine.cache import PAGE_SIZE
from workers.engine.pages import SPARE_PAGE
from workers.model.attention.layout import Layout, Span
from workers.model.transfer import upload

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
LONGEST_RUN = 16  # each row reads its sequence's KV again, which for a prompt would cost more than a graph saves

Forward = Callable[[Tensor, Layout], Tensor]  # token ids [T] -> logits [T, vocabulary]
Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]


class Graphs:
    def __init__(self, forward: Forward, device: torch.device, rows: int, context: int, capture: Capture) -> None:
        sizes = [size for size in SIZES if size < rows] + [min(rows, SIZES[-1])]
        self._device = device
        self._most = sizes[-1]
        self._logits: Tensor | None = None

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._ids, self._positions, self._slots = (zeros(self._most, dtype=torch.int64) for _ in range(3))
        self._lengths = zeros(self._most, dtype=torch.int32) + 1
        self._table = zeros(self._most, -(-context // PAGE_SIZE), dtype=torch.int32)
        starts = torch.arange(self._most + 1, dtype=torch.int32, device=device)
        self._starts = starts  # a graph holds addresses, not references

        def step(size: int) -> Replay:
            tensors = (self._positions[:size], self._slots[:size], starts[: size + 1], self._lengths[:size])
            layout = Layout((), PAGE_SIZE, *tensors, self._table[:size])

            def run() -> Tensor:
                logits = forward(self._ids[:size], layout)
                if self._logits is None:  # in the first, uncaptured run; all graphs then write here
                    self._logits = logits.new_empty(self._most, logits.shape[1])
                return self._logits[:size].copy_(logits)

            return run

        # The largest first, so that the rest fit in the memory that it leaves.
        self._replays = {size: capture(step(size)) for size in sorted(set(sizes), reverse=True)}

    def __call__(self, token_ids: Tensor, spans: list[Span], rows: list[int]) -> Tensor | None:
        """The logits of `rows`, or None if the step doesn't suit a graph."""
        count = len(token_ids)
        if count > self._most or any(span.stop - span.start > LONGEST_RUN for span in spans):
            return None
        size = min(size for size in self._replays if size >= count)
        singles = [Span(at, at + 1, span.pages) for span in spans for at in range(span.start, span.stop)]
        layout = Layout.build(singles + [Span(0, 1, [SPARE_PAGE])] * (size - count), PAGE_SIZE, self._device)
        self._ids[:count] = token_ids
        self._positions[:size] = layout.positions
        self._slots[:size] = layout.slots
        self._lengths[:size] = layout.lengths
        self._table[:size, : layout.page_table.shape[1]] = layout.page_table
        return self._replays[size]().index_select(0, upload(rows, self._device, np.int64))


def cuda_capture(device: torch.device) -> Capture:
    pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they can share their memory
    stream = torch.cuda.Stream(device)

    def capture(step: Replay) -> Replay:
        # First a plain run on the capturing stream, where libraries set up their workspaces. A model that waits for
        # the device raises here, as it must: once capturing, transformers would instead copy an expert for each token.
        stream.wait_stream(torch.cuda.current_stream(device))
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # The outer block puts the stream back, which `graph` doesn't if the capture breaks.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool=pool, stream=stream):
            logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    return capture
