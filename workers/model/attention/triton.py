"""Paged attention on a GPU, in Triton.

A sequence's queries in one step are a short run (decoding, or checking a draft) or a long one (a prompt). Short runs
get narrow tiles, and their keys are split among programs when the batch alone would leave the GPU idle. Long runs get
wide tiles. Launches depend only on tensors' shapes, so any call can be captured in a CUDA graph and replayed.

One call on a single sequence of more than `SHORT_RUN` tokens compiles every kernel for that kind of layer: its device,
dtype, head counts, head size and page size, whether it has a soft cap, and its sinks' dtype. Nothing else recompiles.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from workers.model.attention import triton_kernels as kernels
from workers.model.attention.layout import Layout, Options

SHORT_RUN = 16  # the most queries in a short run
MAX_SPLITS = 64
PROGRAMS_PER_PROCESSOR = 4  # so that some compute while others wait for memory
NO_WINDOW = 1 << 30


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# (bytes an element, head size up to): the tiles of short runs and of long ones. None spills registers, and all fit in
# 99 KiB of shared memory, the least that a GPU from sm_80 on gives a program. The page look-up takes stages of its
# own, so double-buffering the keys takes five. Exact float32 has no tensor cores, so its tiles are small.
TILES = {
    (2, 64): (Tile(16, 64, 4, 5), Tile(128, 64, 8, 5)),
    (2, 128): (Tile(16, 64, 4, 3), Tile(128, 32, 8, 5)),
    (2, 256): (Tile(16, 32, 4, 3), Tile(64, 32, 8, 3)),
    (4, 128): (Tile(16, 32, 8, 2), Tile(32, 32, 8, 2)),
    (4, 256): (Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
}


def supports(head_size: int, dtype: torch.dtype) -> bool:
    return 0 < head_size <= 256 and dtype in (torch.bfloat16, torch.float16, torch.float32)


def attend(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, layout: Layout, options: Options) -> Tensor:
    with torch.cuda.device_of(query):  # Triton launches on the current device, wherever its arguments are
        _store(_dense(key), _dense(value), cache, layout)
        return _read(_dense(query), cache, layout, options)


def _store(key: Tensor, value: Tensor, cache: Tensor, layout: Layout) -> None:
    tokens, kv_heads, size = key.shape
    kernels.store[(tokens,)](
        *(key, value, cache, layout.slots),
        *(*key.stride()[:2], *value.stride()[:2], cache.shape[2] * layout.page_size),
        KV_HEADS=kv_heads,
        SIZE=size,
        PADDED_HEADS=_power_of_two(kv_heads),
        PADDED_SIZE=_power_of_two(size),
        enable_fp_fusion=True,  # Triton 3.9 warns unless told, as its default is about to change
    )


def _read(query: Tensor, cache: Tensor, layout: Layout, options: Options) -> Tensor:
    tokens, heads, size = query.shape
    sequences, kv_heads = layout.lengths.shape[0], cache.shape[1]
    group, padded = heads // kv_heads, max(16, _power_of_two(size))  # `tl.dot` sums over at least 16
    narrow, wide = next(TILES[width, most] for width, most in TILES if width == query.element_size() and size <= most)
    longest = tokens - sequences + 1  # a bound, as every sequence has a query
    short = min(longest, SHORT_RUN)
    splits = min(max(_programs(query.device) // (sequences * kv_heads), 1), MAX_SPLITS)

    result = query.new_empty(query.shape)
    shape = (sequences if splits > 1 else 1, short, heads, splits)  # one split goes straight to the result
    parts = query.new_empty((*shape, size), dtype=torch.float32)
    log_totals = query.new_empty(shape, dtype=torch.float32)
    sinks = None if options.sinks is None else options.sinks.contiguous()
    softcap = None if options.softcap is None else float(options.softcap)  # Triton would compile again for an int
    window = min(options.window or NO_WINDOW, NO_WINDOW)

    def launch(grid: tuple[int, int, int], tile: Tile, *, long: bool) -> None:
        kernels.attention[grid](
            *(query, cache, sinks, result, parts, log_totals, layout.query_starts, layout.lengths, layout.page_table),
            *(*query.stride()[:2], layout.page_table.stride(0), cache.shape[2] * layout.page_size),
            *(sequences, short, window, float(options.scale), softcap),
            LONG=long,
            KV_HEADS=kv_heads,
            GROUP=group,
            SIZE=size,
            PADDED_SIZE=padded,
            PAGE_SIZE=layout.page_size,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )

    launch((sequences * -(-short * group // narrow.rows), kv_heads, splits), narrow, long=False)
    if splits > 1:
        kernels.merge[sequences, short, heads](
            *(result, parts, log_totals, layout.query_starts, splits),
            SIZE=size,
            PADDED_SIZE=padded,
            MAX_SPLITS=MAX_SPLITS,
            enable_fp_fusion=True,
        )
    if longest > short:
        launch((sequences + tokens * group // wide.rows, kv_heads, 1), wide, long=True)
    return result


@functools.cache
def _programs(device: torch.device) -> int:
    """How many programs fill the device. A CPU, where Triton's interpreter runs, stands in for a tiny GPU."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    return PROGRAMS_PER_PROCESSOR * processors


def _dense(tensor: Tensor) -> Tensor:
    """The kernels take any strides between tokens and between heads, but need each head in one piece."""
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
