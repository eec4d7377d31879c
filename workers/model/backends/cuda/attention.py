"""Paged attention on a GPU, in Triton.

A sequence's queries in one step are a short run (decoding, or checking drafts) or a long one (a prompt). A short run's
keys are split among programs, in proportion to their number, so that neither a small batch nor one long sequence
leaves the GPU idle. Launches depend only on tensors' shapes, so any call can be captured in a CUDA graph and replayed.

One call on a single sequence of more than `SHORT_RUN` tokens compiles every kernel for that kind of layer: its device,
dtype, head counts, head size, rank and page size, whether it has a soft cap, and its sinks' dtype. No other call does.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.backends.cuda.kernels import attention as kernels
from workers.model.backends.layout import AttentionOptions, BatchLayout

SHORT_RUN = 16  # the most queries in a short run
MAX_SPLITS = 64
MERGED_DIMS = 64  # of a head, in one program
FEWEST_KEYS = 64  # in a split
PROGRAMS_PER_PROCESSOR = 8  # so that some compute while others wait for memory, and the last wave is short
MAX_ROTATED = 64  # what a latent may have beyond its rank, which the tiles leave room for
NO_WINDOW = 1 << 30


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# (bytes an element, head size up to): the tiles for a few rows and for many. None spills registers, and all fit in
# 99 KiB of shared memory, the least that a GPU from sm_80 on gives a program. The page look-up takes stages of its
# own, so double-buffering the keys takes five. Exact float32 has no tensor cores, so its tiles are small.
TILES = {
    (2, 64): (Tile(16, 64, 4, 5), Tile(128, 64, 8, 5)),
    (2, 128): (Tile(16, 64, 4, 3), Tile(128, 32, 8, 5)),
    (2, 256): (Tile(16, 32, 4, 3), Tile(64, 32, 8, 3)),
    (2, 512): (Tile(16, 16, 8, 3), Tile(32, 16, 8, 3)),
    (4, 128): (Tile(16, 32, 8, 2), Tile(32, 32, 8, 2)),
    (4, 256): (Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
    (4, 512): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}


class Splits(NamedTuple):
    """How a step's short runs are shared out. The kernels say what each tensor holds."""

    item_starts: Tensor
    owners: Tensor
    longest: Tensor


def supports(head_size: int, dtype: torch.dtype, rank: int | None = None) -> bool:
    size = rank or head_size
    widths = {2, 4} if dtype == torch.int8 else {dtype.itemsize}  # 8 bits are widened to the queries' type
    has_tiles = widths <= {width for width, most in TILES if 0 < size <= most}
    return has_tiles and head_size - size <= MAX_ROTATED


def attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    layout: BatchLayout,
    options: AttentionOptions,
) -> Tensor:
    with torch.cuda.device_of(query):  # Triton launches on the current device, wherever its arguments are
        if key is not None and value is not None:
            _store(_dense(key), _dense(value), cache, layout)
        elif key is not None:
            _store_latent(_dense(key), cache, layout, options.rank or key.shape[2])
        result = query.new_zeros(*query.shape[:2], options.rank or query.shape[2])
        return read(_dense(query), cache, layout, options, result)


def _store(key: Tensor, value: Tensor, cache: Tensor, layout: BatchLayout) -> None:
    tokens, kv_heads, size = key.shape
    kernels.store[(tokens,)](
        *(key, value, cache, layout.slots),
        *(*key.stride()[:2], *value.stride()[:2], cache.shape[2] * layout.page_size),
        KV_HEADS=kv_heads,
        SIZE=size,
        PADDED_HEADS=_power_of_two(kv_heads),
        PADDED_SIZE=_power_of_two(size),
        WIDTH=cache.shape[4],
        PAGE_SIZE=layout.page_size,
        enable_fp_fusion=True,  # Triton 3.9 warns unless told, as its default is about to change
    )


def _store_latent(latent: Tensor, cache: Tensor, layout: BatchLayout, rank: int) -> None:
    tokens, _, size = latent.shape
    kernels.store_latent[(tokens,)](
        *(latent, cache, layout.slots, latent.stride(0)),
        RANK=rank,
        SIZE=size,
        PADDED_SIZE=_power_of_two(max(rank, size - rank)),
        WIDTH=cache.shape[4],
        PAGE_SIZE=layout.page_size,
        enable_fp_fusion=True,
    )


def read(query: Tensor, cache: Tensor, layout: BatchLayout, options: AttentionOptions, result: Tensor) -> Tensor:
    """Attend over what is in the cache. `result` may be `query` itself. Its rows of padding are left as they are."""
    tokens, heads, size = result.shape
    rest = query.shape[2] - size
    sequences, kv_heads = layout.lengths.shape[0], cache.shape[1]
    group, padded = heads // kv_heads, max(16, _power_of_two(size))  # `tl.dot` sums over at least 16
    narrow, wide = next(TILES[width, most] for width, most in TILES if width == query.element_size() and size <= most)
    short = min(layout.longest, SHORT_RUN)
    few = min(short, max(1, narrow.rows // group))  # the queries that fit a narrow tile
    window = min(options.window or NO_WINDOW, NO_WINDOW)
    if (key := (Splits, window, kv_heads)) not in layout.memo:
        layout.memo[key] = _split(layout, window, max(1, _programs(query.device) // kv_heads))
    splits: Splits = layout.memo[key]
    items = len(splits.owners)

    parts = query.new_empty((items, short, heads, size), dtype=torch.float32)
    log_totals = query.new_empty((items, short, heads), dtype=torch.float32)
    sinks = None if options.sinks is None else options.sinks.contiguous()
    softcap = None if options.softcap is None else float(options.softcap)  # Triton would compile again for an int

    def launch(tile: Tile, fewest: int, most: int) -> None:
        long = fewest > SHORT_RUN
        programs = sequences + tokens * group // tile.rows if long else items * -(-most * group // tile.rows)
        kernels.attention[programs, kv_heads](
            *(query, cache, sinks, result, parts, log_totals, layout.query_starts, layout.lengths, layout.page_table),
            *(splits.item_starts, splits.owners),
            *(*query.stride()[:2], layout.page_table.stride(0), cache.shape[2] * layout.page_size),
            *(sequences, items, fewest, most, short, window, float(options.scale), softcap),
            LONG=long,
            KV_HEADS=kv_heads,
            GROUP=group,
            SIZE=size,
            PADDED_SIZE=padded,
            LATENT=bool(options.rank),
            REST=rest,
            PADDED_REST=max(16, _power_of_two(rest)),
            WIDTH=cache.shape[4],
            PAGE_SIZE=layout.page_size,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )

    launch(narrow, 1, few)
    if short > few:  # a wide tile holds all of a sequence's drafts, so their keys are read once
        launch(wide, few + 1, short)
    kernels.merge[len(splits.longest), heads, -(-size // MERGED_DIMS)](
        *(result, parts, log_totals, layout.query_starts, splits.item_starts, splits.longest, short),
        SIZE=size,
        DIMS=MERGED_DIMS,
        MAX_SPLITS=MAX_SPLITS,
        enable_fp_fusion=True,
    )
    if layout.longest > short:
        launch(wide, short + 1, layout.longest)
    return result


def _split(layout: BatchLayout, window: int, programs: int) -> Splits:
    """Give each short run an item for each `programs`-th of all their keys, and every sequence at least one.

    It is worked out on the device, once a step, so that a graph can hold it.
    """
    counts, sequences = layout.query_starts.diff(), len(layout.lengths)
    keys = layout.lengths.clamp(max=window) * ((counts > 0) & (counts <= SHORT_RUN))
    splits = (keys // (keys.sum() // programs + 1).clamp(min=FEWEST_KEYS)).clamp_(1, MAX_SPLITS)
    ends = splits.cumsum(0, dtype=torch.int32)
    items = torch.arange(min(sequences + programs, sequences * MAX_SPLITS), dtype=torch.int32, device=ends.device)
    owners = torch.searchsorted(ends, items, right=True, out_int32=True)
    return Splits(F.pad(ends, (1, 0)), owners, splits.topk(min(sequences, programs), sorted=False).indices)


@functools.cache
def _programs(device: torch.device) -> int:
    """How many programs fill the device. A CPU, where Triton's interpreter runs, stands in for a tiny GPU."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
    return PROGRAMS_PER_PROCESSOR * processors


def _dense(tensor: Tensor) -> Tensor:
    """The kernels take any strides between tokens and between heads, but need each head in one piece."""
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
