"""Products with the weights of a `QuantizedStack`, which are unpacked in registers, a tile at a time."""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _plane(words, at, is_column, PADDED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    word = at * WIDTH // 32 + tl.arange(0, DEPTH * WIDTH // 32)
    packed = tl.load(
        words[:, None] + word[None, :], is_column[:, None] & (word < PADDED * WIDTH // 32)[None, :], other=0
    )
    fields = packed[:, :, None] >> (tl.arange(0, 32 // WIDTH) * WIDTH)[None, None, :]
    return tl.reshape(fields & ((1 << WIDTH) - 1), [COLUMNS, DEPTH])


@triton.jit
def _numbers(
    levels,
    table,
    output,
    at,
    is_column,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """[COLUMNS, DEPTH]: what the levels stand for. Small floats get their bits moved to where a float16 has them."""
    if BITS == 8:
        depth = at + tl.arange(0, DEPTH)
        mask = is_column[:, None] & (depth < PADDED)[None, :]
        numbers = tl.load(levels + output[:, None] * PADDED + depth[None, :], mask, other=0)
        if CODE == "e4m3":
            numbers = (numbers.to(tl.int32) << 7 & 0xBF80).to(tl.uint16).to(tl.float16, bitcast=True) * 256
        elif CODE == "hardware":
            numbers = numbers.to(tl.float8e4nv, bitcast=True)
    else:
        words = levels + output * (PADDED * BITS // 32)
        numbers = tl.zeros([COLUMNS, DEPTH], tl.int32)
        if BITS & 4:
            numbers = _plane(words, at, is_column, PADDED, 4, COLUMNS, DEPTH)
        if BITS & 2:
            numbers |= _plane(words + PADDED * (BITS & 4) // 32, at, is_column, PADDED, 2, COLUMNS, DEPTH) << (BITS & 4)
        if BITS & 1:
            numbers |= _plane(words + PADDED * (BITS & 6) // 32, at, is_column, PADDED, 1, COLUMNS, DEPTH) << (BITS & 6)
        if CODE == "e2m1":
            numbers = ((numbers & 8) << 12 | (numbers & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True) * 32768
        elif table is not None:
            numbers = tl.load(table + numbers)
        else:
            # As the low bits of 2 ** 23, since a GPU converts integers several times slower than it adds.
            numbers = (numbers | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + (1 << (BITS - 1)))
    return numbers


@triton.jit
def quantized_tile(
    x,
    x_scales,  # [rows, inputs / DEPTH], if x is in FP8
    levels,
    scales,
    offsets,
    order,  # of this matrix
    table,
    row,  # [ROWS], in x
    is_row,
    output,  # [COLUMNS], among all the stack's
    is_column,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,  # a power of two, which may exceed INPUTS
    CODE: tl.constexpr,  # as in a Scheme, or "hardware" for FP8 that the GPU has instructions for
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """float32 [ROWS, COLUMNS]"""
    PADDED: tl.constexpr = (INPUTS + 31) // 32 * 32
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    SHARED: tl.constexpr = GROUP if GROUP < DEPTH else DEPTH  # the inputs of a tile that have one scale
    SCALED_LAST: tl.constexpr = GROUPS == 1 and offsets is None and x_scales is None
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        depth = at + tl.arange(0, DEPTH)
        source = depth if order is None else tl.load(order + depth, depth < INPUTS, other=0)
        left = tl.load(
            x + row[:, None] * INPUTS + source[None, :], is_row[:, None] & (depth < INPUTS)[None, :], other=0
        )
        right = _numbers(levels, table, output, at, is_column, PADDED, BITS, CODE, COLUMNS, DEPTH)
        if x_scales is not None:
            own = tl.load(x_scales + row * tl.cdiv(INPUTS, DEPTH) + at // DEPTH, is_row, other=0.0)
            scale = tl.load(scales + output * GROUPS + at // GROUP, is_column, other=0.0).to(tl.float32)
            total += tl.dot(left.to(tl.float8e4nv, bitcast=True), tl.trans(right)) * own[:, None] * scale[None, :]
        else:
            if not SCALED_LAST:
                group = at // GROUP + tl.arange(0, DEPTH // SHARED)
                place, mask = output[:, None] * GROUPS + group[None, :], is_column[:, None] & (group < GROUPS)[None, :]
                values = tl.reshape(right.to(tl.float32), [COLUMNS, DEPTH // SHARED, SHARED])
                values *= tl.load(scales + place, mask, other=0.0).to(tl.float32)[:, :, None]
                if offsets is not None:
                    values += tl.load(offsets + place, mask, other=0.0).to(tl.float32)[:, :, None]
                right = tl.reshape(values, [COLUMNS, DEPTH])
            total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")
    if SCALED_LAST:
        total *= tl.load(scales + output, is_column, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["rows"])
def quantized_product(
    x,  # [rows, inputs]
    x_scales,
    levels,
    scales,
    offsets,
    table,
    bias,  # or None
    result,  # [rows, outputs]
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Grid: [row tiles, column tiles], so that programs which run together read the same weights."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < rows, column < OUTPUTS
    total = quantized_tile(
        x, x_scales, levels, scales, offsets, None, table, row, is_row, column, is_column,
        INPUTS, BITS, GROUP, CODE, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + column, is_column, other=0.0).to(tl.float32)[None, :]
    tl.store(result + row[:, None] * OUTPUTS + column[None, :], total, is_row[:, None] & is_column[None, :])


@triton.jit
def round_to_fp8(x, result, scales, INPUTS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr):
    """Each DEPTH inputs of a row get a scale. `result` takes the numbers' bits. Grid: [rows, tiles / TILES]."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILES + tl.arange(0, TILES)
    depth = tile[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    values = tl.load(x + row * INPUTS + depth, depth < INPUTS, other=0.0).to(tl.float32)
    # The sum is NaN if a value is not finite, which the results must show.
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / FP8_MAX + tl.sum(values * 0, 1)
    rounded = (values / scale[:, None]).to(tl.float8e4nv).to(tl.int8, bitcast=True)
    tl.store(result + row * INPUTS + depth, rounded, depth < INPUTS)
    tl.store(scales + row * tl.cdiv(INPUTS, DEPTH) + tile, scale, tile * DEPTH < INPUTS)
