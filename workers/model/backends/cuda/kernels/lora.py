"""LoRA's two products, for a batch whose rows belong to many adapters. A tile is some rows of one adapter.

The weights are found through a table of addresses, so a graph goes on working when adapters come and go.
"""

import triton
import triton.language as tl


@triton.jit
def find_update(tiles, table, site, layer, TARGETS: tl.constexpr, ROWS: tl.constexpr):
    """This program's rows, and its entry in the table: the addresses of A and B, the rank, and the scale's bits."""
    tile = tiles + tl.program_id(0) * (1 + ROWS)
    return tl.load(tile + 1 + tl.arange(0, ROWS)), table + (tl.load(tile) * TARGETS + tl.load(site + 3 * layer)) * 4


@triton.jit
def shrink(
    x,  # [T, inputs]
    tiles,  # [tiles, 1 + ROWS]: an adapter, and its rows, padded with -1
    table,  # [adapters, TARGETS, 4]
    site,  # [layers, 3]: each one's target, first column and outputs
    low,  # [T, layers, SPLITS, RANK] float32: A x, in parts that are still to be added up
    TARGETS: tl.constexpr,
    LAYERS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,  # the largest
    STORED: tl.constexpr,
    SPLITS: tl.constexpr,  # of the inputs, or a few rows would leave most of the GPU idle
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Grid: [tiles, layers * SPLITS, RANK / RANKS]."""
    layer, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    row, update = find_update(tiles, table, site, layer, TARGETS, ROWS)
    rank = tl.load(update + 2)
    if tl.program_id(2) * RANKS >= rank:
        return
    a = tl.multiple_of(tl.load(update).to(tl.pointer_type(STORED)), 16)
    column, is_row = tl.program_id(2) * RANKS + tl.arange(0, RANKS), (row >= 0)[:, None]
    total = tl.zeros([ROWS, RANKS], tl.float32)
    for at in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
        depth = at + tl.arange(0, DEPTH)
        left = tl.load(x + row[:, None] * INPUTS + depth[None, :], is_row & (depth < INPUTS)[None, :], other=0.0)
        right = tl.load(a + column[None, :] * INPUTS + depth[:, None], (depth < INPUTS)[:, None], other=0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    tl.store(low + ((row[:, None] * LAYERS + layer) * SPLITS + split) * RANK + column[None, :], total, is_row)


@triton.jit
def add_updates(
    out,  # [T, WIDTH]: the layers' results, side by side
    tiles,
    table,
    site,
    low,
    TARGETS: tl.constexpr,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    STORED: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Grid: [tiles, layers, the widest layer's outputs / COLUMNS]."""
    layer = tl.program_id(1)
    row, update = find_update(tiles, table, site, layer, TARGETS, ROWS)
    rank, outputs = tl.load(update + 2).to(tl.int32), tl.load(site + 3 * layer + 2)
    if (rank == 0) | (tl.program_id(2) * COLUMNS >= outputs):
        return
    b = tl.multiple_of(tl.load(update + 1).to(tl.pointer_type(STORED)), 16)
    scale = tl.load(update + 3).to(tl.int32).to(tl.float32, bitcast=True)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = (row >= 0)[:, None], (column < outputs)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, rank, RANKS):
        depth = at + tl.arange(0, RANKS)
        left = tl.zeros([ROWS, RANKS], tl.float32)
        for split in tl.static_range(SPLITS):
            part = ((row[:, None] * LAYERS + layer) * SPLITS + split) * RANK + depth[None, :]
            left += tl.load(low + part, is_row, other=0.0)
        right = tl.load(b + column[None, :] * tl.multiple_of(rank, RANKS) + depth[:, None], is_column, other=0.0)
        total = tl.dot(left.to(out.dtype.element_ty), right.to(out.dtype.element_ty), total, input_precision="ieee")
    place = out + row[:, None] * WIDTH + tl.load(site + 3 * layer + 1) + column[None, :]
    tl.store(place, tl.load(place, is_row & is_column).to(tl.float32) + scale * total, is_row & is_column)
